"""The predicted memory and speed, in words and as the table of ``--fit``."""

from validate_model.schema.results import FitRow, Measurements, Result
from validate_model.schema.sizes import size_in_words


def peak(result: Result) -> str:
    """Describe the predicted peak memory and its parts, the headroom and the longest context."""
    measured = result.measurements
    if (total := measured.peak_bytes) is None:
        return ""
    cache, working = measured.cache_bytes or 0, measured.working_bytes or 0
    tokens = f" at {measured.context_length:,} tokens" if measured.context_length else ""
    tokens += f" and a reply of {measured.reply_tokens:,}" if measured.reply_tokens else ""
    parts = {"weights": total - cache - working, "cache": cache, "working memory": working}
    named = ", ".join(f"{name} {size_in_words(size)}" for name, size in parts.items() if size)
    machine = f" on each of {measured.ranks} machines" if measured.ranks else ""
    line = f"predicted peak {size_in_words(total)}{tokens}{machine} ({named})"
    if (limit := measured.memory_limit_bytes) is None:
        return line
    side = "under" if total <= limit else "over"
    line += f"; {size_in_words(abs(limit - total))} {side} the limit of {size_in_words(limit)}"
    if measured.longest_context is not None:
        line += f"; longest context {measured.longest_context:,} tokens"
    if measured.requests_that_fit is not None:
        line += f"; requests that fit at once: {measured.requests_that_fit:,}"
    return line


def fit_table(result: Result) -> tuple[list[str], list[list[str]]]:
    """Build the ``--fit`` table, without Macs too small for any row or larger than needed."""
    macs = list(result.fit[0].longest_context) if result.fit else []
    columns = [[row.longest_context[mac] for row in result.fit] for mac in macs]
    first = next((n for n, column in enumerate(columns) if any(column)), len(macs) - 1)
    last = next((n for n, column in enumerate(columns) if column == columns[-1]), 0)
    kept = macs[first : max(first, last) + 1]
    headings = [*kept[:-1], *(mac if mac == macs[-1] else f"{mac}+" for mac in kept[-1:])]
    rows = [
        [
            "as it is" if row.bits is None else f"{row.bits}-bit",
            size_in_words(row.weight_bytes),
            *(f"{row.longest_context[mac]:,}" if row.longest_context[mac] else "-" for mac in kept),
            *_speed_cells(row),
        ]
        for row in result.fit
    ]
    speeds = ["Tokens/s", "Prompt/s"] if any(row.generation_tps for row in result.fit) else []
    return ["Longest context", "Weights", *headings, *speeds], rows


def _speed_cells(row: FitRow) -> list[str]:
    return [round_figure(speed) for speed in (row.generation_tps, row.prompt_tps) if speed]


def round_figure(value: float) -> str:
    """Format a prediction to two significant digits, since it is no more accurate than that."""
    return f"{float(f'{value:.2g}'):,g}"


def span(value: float, spread: float | None) -> str:
    """Format the range around a prediction that holds 80% of real runs."""
    low, high = (round_figure(value * (spread or 1) ** power) for power in (-1, 1))
    return low if low == high else f"{low} to {high}"


def speed_lines(measured: Measurements) -> list[str]:
    """Describe the predicted speeds as ranges, where the time goes, and an agent turn's latency."""
    if not (measured.generation_tps and measured.prompt_tps and measured.first_token_seconds):
        return []
    spread = measured.prompt_tps_spread
    lines = [
        f"predicted speed on an {measured.chip}: "
        f"{span(measured.generation_tps, measured.generation_tps_spread)} tokens a second; "
        f"the prompt at {span(measured.prompt_tps, spread)}, so the first token after "
        f"{span(measured.first_token_seconds, spread)} s",
        measured.where_time_goes or "",
    ]
    if wait := measured.agent_turn_seconds:
        lines.append(
            f"each turn of an agent's loop reads {measured.reread_share:.0%} of the prompt again, "
            f"and is predicted to wait {span(wait, spread)} s"
        )
    return lines
