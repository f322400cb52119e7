"""One self-contained page: the runtime matrix, the findings, and plots by layer."""

import base64
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from validate_model.reports import wording
from validate_model.schema.results import Result
from validate_model.schema.sizes import FLOAT16_MAX

_TEMPLATES = Path(__file__).parent / "templates"
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 700, 16, 216


def render(results: Sequence[Result], *, verbose: bool = False) -> str:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    environment.filters["with_code"] = _with_code
    script = (_TEMPLATES / "sort.js").read_text("utf-8")
    return environment.get_template("report.html").render(
        results=results,
        verbose=verbose,
        wording=wording,
        plot=_plot,
        float16_max=FLOAT16_MAX,
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def _with_code(text: str) -> Markup:
    pieces = wording.printable(text).split("`")
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(p) if i % 2 else escape(p) for i, p in enumerate(pieces))


def _plot(values: Sequence[float | None], marks: Sequence[float | None]) -> dict[str, Any]:
    """Lay out a plot of one value for each layer.

    Positions on a logarithmic axis that shows the ``marks`` too. None is not finite.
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
