"""The lines about running on a Mac for a model card, other than the ``--fit`` table."""

from validate_model.reports.predictions import speed_lines
from validate_model.schema.results import Result
from validate_model.schema.sizes import size_in_words


def suits_a_card(result: Result) -> bool:
    """Whether a result can be shown as a model card: it has a ``--fit`` table, and passed."""
    return bool(result.fit) and result.verdict in ("pass", "warn")


def card_lines(result: Result) -> list[str]:
    """List the card's lines: size and bits, releases, distance from the source, speed, warnings."""
    found, lines = result.measurements, []
    if found.weight_bytes:
        bits = f", at {found.bits_per_weight:.3g} bits a weight" if found.bits_per_weight else ""
        lines.append(f"Weights: {size_in_words(found.weight_bytes)}{bits}")
    lines += _release_lines(result)
    if found.kl_divergence is not None:
        # A local path is useless to the card's readers, and may reveal the author's user name.
        name = (result.source or "").rstrip("/")
        name = name.rpartition("/")[2] if name.startswith(("/", ".", "~")) else name
        lines.append(
            f"Distance from the source, {name}: KL divergence {found.kl_divergence:.3g}, and the "
            f"same top token {found.top1_agreement:.0%} of the time, on {found.tokens:,} tokens"
        )
    lines += [line[0].upper() + line[1:] for line in speed_lines(found)[:1]]
    return lines + [f"Known limit: {f.message}" for f in result.findings if f.severity == "warning"]


def _release_lines(result: Result) -> list[str]:
    found, run = result.measurements, [r for r in result.runtimes if r.basis == "executed"]
    checked = ", ".join(f"{r.name} {r.version}" + (f" (mlx {r.mlx})" if r.mlx else "") for r in run)
    oldest = [f"{run[0].name} {found.oldest_release}"] if run and found.oldest_release else []
    oldest += [f"mlx {found.oldest_mlx}"] if found.oldest_mlx else []
    lines = [f"Oldest releases that work: {' and '.join(oldest)}"] if oldest else []
    return [*lines, f"Checked with {checked}"] if checked else lines
