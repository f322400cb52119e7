"""What a predicted runtime makes of a config: dispatch, decoding, rope and unread keys."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from validate_model.rules import catalog, keys
from validate_model.rules.decoding import Decoded
from validate_model.rules.phrasing import listed, settings_text
from validate_model.runtimes.profile import Field, Prediction, RopeSupport
from validate_model.schema.config import ModelConfig
from validate_model.schema.evidence import Meaning
from validate_model.schema.problems import KeyPath, Problem, dotted, shown, value_at
from validate_model.schema.results import Finding
from validate_model.schema.rope import BaseRope
from validate_model.schema.snapshot import CONFIG


@dataclass(frozen=True)
class NotKnown:
    """A question that the profile cannot answer. It rules out a pass."""

    reason: str


@dataclass(frozen=True)
class Reading:
    """A config as one runtime reads it. ``section`` is where the language model's keys are."""

    runtime: str
    facts: Prediction
    architecture: str
    raw: dict[str, Any]
    section: KeyPath
    decoded: Decoded
    meant: ModelConfig
    meaning: Meaning | None

    @property
    def fields(self) -> dict[str, Field]:
        return self.decoded.fields.get((), {}) | self.decoded.fields.get(self.section, {})

    def stated(self, key: str) -> Any:
        place = self.section if key in self.decoded.fields.get(self.section, {}) else ()
        return value_at(self.raw, (*place, key))

    def name(self, key: str) -> str:
        return dotted((*self.section, key))


def architecture_of(raw: dict[str, Any], facts: Prediction, runtime: str) -> str | Finding:
    stated = raw.get(facts.dispatch)
    if facts.dispatch == "architectures":
        if isinstance(stated, list) and len(stated) == 1 and isinstance(stated[0], str):
            return stated[0]
        message = (
            f"{runtime} chooses its loader by `architectures`, which is {shown(stated)} and not "
            "one name"
        )
        fix = 'Name the model\'s class, as in "architectures": ["LlamaForCausalLM"].'
        return catalog.CONFIG_KEY_MISSING(message, fix, file=CONFIG, subject="architectures")
    if isinstance(stated, str):
        return stated
    message = f"the config has no `model_type`, which {runtime} needs"
    return catalog.MODEL_TYPE_MISSING(message, file=CONFIG, subject="model_type")


def decoding_findings(reading: Reading, values: dict[str, Any]) -> Iterator[Finding]:
    """``values`` are those that the config means for the missing keys, where it says."""
    if missing := reading.decoded.missing:
        settings = {path: values[path[-1]] for path in missing if path[-1] in values}
        yield catalog.CONFIG_KEY_MISSING(
            f"{reading.runtime} requires {listed(map(dotted, missing), 8)}, which the config "
            "lacks or has elsewhere",
            f"Add {settings_text(settings)}." if len(settings) == len(missing) else None,
            file=CONFIG,
            subject=dotted(missing[0]),
        )
    for path, wanted in list(reading.decoded.mistyped.items())[:8]:
        message = (
            f"`{dotted(path)}` is {shown(value_at(reading.raw, path))}, but {reading.runtime} "
            f"decodes it as {wanted}"
        )
        yield catalog.CONFIG_KEY_REFUSED(message, file=CONFIG, subject=dotted(path))


def refusal_outcome(reading: Reading, refusal: str) -> Finding | NotKnown:
    """For a runtime that leaves the config to transformers, which gave this ``refusal``."""
    if "AutoConfig" in str(reading.raw.get("auto_map")):
        return NotKnown(
            f"{reading.runtime} reads the config with the repo's code, which is not run"
        )
    field = re.search(r"(?:field |^)'(\w+)'", refusal)
    message = f"{reading.runtime} reads the config with transformers, which refuses it: {refusal}"
    return catalog.CONFIG_KEY_REFUSED(message, file=CONFIG, subject=field and field[1])


def repeated_key_findings(reading: Reading, problems: Iterable[Problem]) -> Iterator[Finding]:
    if not reading.facts.refuses_repeated_keys:
        return
    read = {(*place, key) for place, fields in reading.decoded.fields.items() for key in fields}
    for problem in problems:
        if problem.kind == "duplicate" and problem.path in read:
            message = f"`{problem.subject}` is given twice, which {reading.runtime} refuses"
            yield catalog.DUPLICATE_KEY(
                message, file=CONFIG, subject=problem.subject, severity="error", effect="crash"
            )


def rope_findings(reading: Reading) -> Iterator[Finding | NotKnown]:
    ropes = reading.meant.rope_parameters
    rope = ropes.get("full_attention") if isinstance(ropes, dict) else ropes
    if rope is None or (reading.meaning and "rope_parameters" not in reading.meaning.used):
        return
    names = {reading.architecture, "*"}
    support = next((s for s in reading.facts.rope if names & set(s.architectures)), None)
    kind = str(getattr(rope, "rope_type", "default"))
    applied = "default"
    if support is None and kind not in ("default", "mrope"):
        yield NotKnown(
            f"whether {reading.runtime} applies `{kind}` rope to this architecture is not known"
        )
        applied = kind
    elif support and support.key and isinstance(block := reading.stated(support.key), dict):
        outcome = _scaling_outcome(
            reading,
            support,
            layered if isinstance(layered := block.get("full_attention"), dict) else block,
        )
        if isinstance(outcome, Finding):
            yield outcome
            return
        applied = "longrope" if outcome == "su" else outcome
    lost = kind not in ("default", "mrope", applied)
    yield from _base_findings(reading, rope, f", and ignores `{kind}` scaling too" * lost) or (
        [_ignored_scaling(reading, kind)] * lost
    )


def _scaling_outcome(
    reading: Reading, support: RopeSupport, block: dict[str, Any]
) -> str | Finding:
    """The kind that is applied, or the finding that loading fails."""
    key = reading.name(str(support.key))
    kind = next((str(block[word]) for word in support.spellings if word in block), None)
    lacking = [
        k for group in ("*", kind) for k in support.needs.get(group or "", ()) if k not in block
    ]
    outcome = support.untyped if kind is None else support.exceptions.get(kind, support.otherwise)
    if kind in support.applied and not lacking:
        return str(kind)
    if lacking:
        complaint = f"lacks {listed(lacking)}"
    elif outcome == "ignored":
        return "default"
    else:
        complaint = f"is of the kind `{kind}`" if kind else f"has no {listed(support.spellings)}"
    how = "aborts the whole process" if outcome == "abort" else "fails to load"
    fix = (
        f"{reading.runtime} applies {listed(support.applied, 9)} here, named by "
        f"{listed(support.spellings)}."
    )
    message = f"`{key}` {complaint}, on which {reading.runtime} {how}"
    return catalog.CONFIG_KEY_REFUSED(message, fix, file=CONFIG, subject=key)


def _ignored_scaling(reading: Reading, kind: str) -> Finding:
    key = reading.name(
        "rope_scaling"
        if value_at(reading.raw, (*reading.section, "rope_scaling"))
        else "rope_parameters"
    )
    past = " past the trained length" if kind == "dynamic" else ""
    message = f"`{key}`: `{kind}` scaling is meant{past}, but {reading.runtime} applies none"
    return catalog.ROPE_MISREAD(
        message, file=CONFIG, subject=key, severity="warning" if past else "error"
    )


def _base_findings(reading: Reading, rope: BaseRope, also: str) -> list[Finding | NotKnown]:
    meant, fields = rope.rope_theta, reading.fields
    if not isinstance(meant, int | float) or (
        "rope_parameters" in fields and reading.stated("rope_parameters")
    ):
        return []
    if "rope_theta" in fields:
        used, fix = (
            reading.stated("rope_theta") or fields["rope_theta"].default,
            f"Write {settings_text({(*reading.section, 'rope_theta'): meant})}.",
        )
    else:
        used, fix = (
            reading.facts.assumes.get("rope_theta"),
            f"No edit to the repo mends this: {reading.runtime} never reads it.",
        )
    if not isinstance(used, int | float):
        return [NotKnown(f"which rope base {reading.runtime} uses for this config is not known")]
    if math.isclose(used, meant, rel_tol=1e-6):
        return []
    message = (
        f"`rope_theta`: base {meant:,.10g} is meant, but {reading.runtime} uses {used:,.10g}{also}"
    )
    return [catalog.ROPE_MISREAD(message, fix, file=CONFIG, subject=reading.name("rope_theta"))]


def unread_findings(reading: Reading) -> Iterator[Finding]:
    """Keys that change the maths, which the runtime has no field for, or another default."""
    meaning, fields, policy = reading.meaning, reading.fields, reading.facts.tensors
    if meaning is None:
        return
    values = {key: v for key, v in meaning.values.items() if key in meaning.used and v is not None}
    unread = {key: value for key, value in values.items() if key not in fields}

    def ignored(key: str, in_use: str, **how: Any) -> Finding:
        doubt = keys.Doubt(key, values[key], None, in_use)
        return keys.ignored_finding(doubt, reading.name(key), reading.runtime).model_copy(
            update=how
        )

    activations = [key for key in ("hidden_act", "hidden_activation") if key in values]
    if activations and not fields.keys() & {"hidden_act", "hidden_activation"}:
        key: str = activations[0]
        usual = str(reading.facts.assumes.get("hidden_act") or meaning.defaults.get(key))
        if keys.activation_family(str(values[key])) != keys.activation_family(usual):
            yield ignored(key, usual)
    if (
        "sliding_window" in unread
        and keys.window_matters("sliding_window", meaning)
        and not any("window" in key for key in fields)
    ):
        yield ignored("sliding_window", "full attention past that length", severity="warning")
    for key in ("attention_bias", "mlp_bias"):
        if (
            unread.get(key) is True
            and meaning.defaults.get(key) is False
            and not any("bias" in k for k in fields)
            and reading.architecture not in policy.always_biased
        ):
            yield ignored(
                key, "no biases", effect="crash" if policy.unexpected == "crash" else "wrong-output"
            )
    hidden, heads = reading.meant.hidden_size, reading.meant.num_attention_heads
    if (
        isinstance(hidden, int)
        and isinstance(heads, int)
        and heads > 0
        and not reading.meant.kv_lora_rank
    ):
        derived = hidden // heads
        if unread.get("head_dim", derived) != derived:
            yield ignored("head_dim", str(derived), effect=policy.sizes.get("head_dim", "crash"))
    for key, spec in fields.items():
        absent = spec.default is not None and all(
            reading.stated(k) is None for k in (key, *spec.aliases)
        )
        if (
            absent
            and values.get(key, spec.default) != spec.default
            and not keys.is_inert(key)
            and not re.search("tie_|_size$", key)
        ):
            yield keys.default_finding(
                reading.name(key),
                values[key],
                spec.default,
                reading.runtime,
                dropped=[],
                certain=False,
            )
