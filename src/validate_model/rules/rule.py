"""One definition per rule feeds its findings, ``--explain`` and the reference page."""

from dataclasses import dataclass

from validate_model.schema.results import Effect, Finding, Severity, encodable

RULES: dict[str, "Rule"] = {}


@dataclass(frozen=True)
class Rule:
    """``severity``, ``effect`` and ``fix`` are the usual ones; a finding may know better."""

    name: str
    severity: Severity
    effect: Effect
    summary: str
    fix: str

    def __post_init__(self) -> None:
        RULES[self.name] = self

    def __call__(
        self,
        message: str,
        fix: str | None = None,
        *,
        file: str | None = None,
        subject: str | None = None,
        line: int | None = None,
        runtime: str | None = None,
        severity: Severity | None = None,
        effect: Effect | None = None,
    ) -> Finding:
        return Finding(
            rule=self.name,
            severity=severity or self.severity,
            effect=effect or self.effect,
            runtime=runtime,
            file=file and encodable(file),
            line=line,
            subject=subject and encodable(subject[:300]),
            message=encodable(message[:1500]),
            fix=encodable((fix or self.fix)[:1500]),
        )
