"""One self-contained page: the verdicts, the findings, and plots of layers, memory and speed."""

import base64
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from validate_model.analysis.memory.macs import WORKING_SETS
from validate_model.reports import predictions, wording
from validate_model.reports.choosing import choice_among
from validate_model.schema.results import Measurements, Result
from validate_model.schema.sizes import FLOAT16_MAX, size_in_words

_TEMPLATES = Path(__file__).parent / "templates"
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 700, 16, 216
# The plot of memory leaves room on its right for the names of the Macs.
_MEMORY_RIGHT, _LABEL_HEIGHT = 640, 11


def render(results: Sequence[Result], *, verbose: bool = False) -> str:
    """Write the results as an HTML page."""
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    environment.filters |= {"with_code": _with_code, "size": size_in_words}
    script = (_TEMPLATES / "sort.js").read_text("utf-8")
    return environment.get_template("report.html").render(
        results=results,
        verbose=verbose,
        wording=wording,
        predictions=predictions,
        choice=choice_among(results),
        speed_plot=_speed_plot,
        plot=_plot,
        memory_plot=_memory_plot,
        float16_max=FLOAT16_MAX,
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def _with_code(text: str) -> Markup:
    pieces = wording.printable(text).split("`")
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(p) if i % 2 else escape(p) for i, p in enumerate(pieces))


def _plot(values: Sequence[float | None], marks: Sequence[float | None]) -> dict[str, Any]:
    """Lay out a plot of one value per layer, on a logarithmic axis that also spans ``marks``.

    A value of None stands for NaN or infinity, and is drawn at the top.
    """
    known = [value for value in (*values, *marks) if value] or [1.0]
    low = max(math.floor(math.log10(min([*known, 1]))), -7)
    high = max(math.ceil(math.log10(max(known))), low + 1)

    def height(value: float | None) -> float:
        share = 1 if value is None else (math.log10(max(value, 10.0**low)) - low) / (high - low)
        return round(_BOTTOM - share * (_BOTTOM - _TOP), 1)

    step = (_RIGHT - _LEFT) / len(values)
    powers = range(low, high + 1, 1 + (high - low) // 9)
    return {
        "x": [round(_LEFT + step * (i + 0.5), 1) for i in range(len(values))],
        "height": height,
        "ticks": [(f"{10.0**power:,g}", height(10.0**power)) for power in powers],
        "left": _LEFT,
        "right": _RIGHT,
    }


def _memory_plot(measured: Measurements) -> dict[str, Any]:
    """Lay out peak memory against context length, with a line for each Mac size in range."""
    points = measured.peak_by_context
    longest, peaks = points[-1].tokens, [point.peak_bytes for point in points]
    enough = min((size for size in WORKING_SETS.values() if size >= max(peaks)), default=0)
    top = 1.08 * max(enough, *peaks, measured.memory_limit_bytes or 0)

    def x(tokens: float) -> float:
        return round(_LEFT + (_MEMORY_RIGHT - _LEFT) * tokens / longest, 1)

    def y(size: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * size / top, 1)

    macs, below = [], math.inf
    for ram, size in WORKING_SETS.items():
        if min(peaks) <= size <= top:
            has_room = below - y(size) >= _LABEL_HEIGHT
            macs.append((f"{ram} GB Mac", y(size), has_room))
            below = y(size) if has_room else below
    return {
        "points": [(x(p.tokens), y(p.peak_bytes), p.tokens, p.peak_bytes) for p in points],
        "ticks": [(size_in_words(size) if size else "0", y(size)) for size in _round_steps(top)],
        "lengths": [(f"{tokens:,}", x(tokens)) for tokens in _round_steps(longest)],
        "macs": macs,
        "left": _LEFT,
        "right": _MEMORY_RIGHT,
    }


def _speed_plot(measured: Measurements, name: str) -> dict[str, Any]:
    """Lay out the speed called ``name`` against context length, with its error range as a band."""
    speeds = [(point.tokens, getattr(point, name)) for point in measured.speed_by_context]
    spread, longest = getattr(measured, f"{name}_spread"), speeds[-1][0]
    top: float = 1.08 * spread * max(speed for _, speed in speeds)

    def x(tokens: float) -> float:
        return round(_LEFT + (_MEMORY_RIGHT - _LEFT) * tokens / longest, 1)

    def y(speed: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * speed / top, 1)

    edges = [(n, s * spread) for n, s in speeds] + [(n, s / spread) for n, s in reversed(speeds)]
    return {
        "points": [(x(n), y(speed), n, predictions.span(speed, spread)) for n, speed in speeds],
        "band": " ".join(f"{x(tokens)},{y(speed)}" for tokens, speed in edges),
        "ticks": [(f"{speed:,}", y(speed)) for speed in _round_steps(top)],
        "lengths": [(f"{tokens:,}", x(tokens)) for tokens in _round_steps(longest)],
        "left": _LEFT,
        "right": _MEMORY_RIGHT,
    }


def _round_steps(most: float) -> range:
    """Up to six round numbers from 0 to ``most``."""
    unit = 10 ** max(math.floor(math.log10(most / 5)), 0)
    step = next(unit * factor for factor in (1, 2, 5, 10) if most / (unit * factor) < 6)
    return range(0, int(most) + 1, step)
