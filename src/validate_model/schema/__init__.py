"""Typed models and pure parsing. The names in ``__all__`` are public; the modules are not."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from validate_model.schema.config import ModelConfig
    from validate_model.schema.config_reading import parse_config
    from validate_model.schema.errors import ConfigError
    from validate_model.schema.results import Report

__all__ = ["ConfigError", "ModelConfig", "Report", "parse_config"]

# Names load on first use, so that the CLI can start its worker before it imports Pydantic.
_MODULE_OF = {
    "ConfigError": "errors",
    "ModelConfig": "config",
    "Report": "results",
    "parse_config": "config_reading",
}


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
