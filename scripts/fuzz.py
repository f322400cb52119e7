"""``make fuzz``. Usage: python -m scripts.fuzz {header,config} [libFuzzer options]"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["validate_model"]):
    from validate_model.schema import ConfigError, parse_config
    from validate_model.schema.header import parse_header
    from validate_model.schema.json_edit import key_lines
    from validate_model.schema.json_text import read_object

_ROPE = {"type": "longrope", "factor": 2.0, "long_factor": [1.5], "mrope_section": [1]}
_TEXT = {"n_embd": 8, "n_head": 4, "rope_scaling": _ROPE, "partial_rotary_factor": 0.5}
_SEEDS = {
    "header": {"a": {"dtype": "F16", "shape": [2, 1], "data_offsets": [0, 4]}, "__metadata__": {}},
    "config": {"text_config": _TEXT, "quantization": {"bits": 4}, "x": {"__float__": "NaN"}},
}


def header(data: bytes) -> None:
    parse_header(data, len(data) + 12)


def config(data: bytes) -> None:
    with contextlib.suppress(ConfigError):
        parse_config(parse_config(data).model_dump())
    if (document := read_object(data)).value is not None:
        key_lines(document.text)(("text_config", "n_embd"))


if __name__ == "__main__":
    target = sys.argv[1]
    with tempfile.TemporaryDirectory() as corpus:
        (Path(corpus) / "seed").write_text(json.dumps(_SEEDS[target]))
        atheris.ServedModel(
            [sys.argv[0], corpus, *sys.argv[2:]], {"header": header, "config": config}[target]
        )
        atheris.Fuzz()
