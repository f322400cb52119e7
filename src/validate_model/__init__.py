"""Will this Hugging Face repo load and compute the right thing on Apple silicon?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from validate_model import schema
    from validate_model.api.dry_running import dry_run
    from validate_model.api.publishing import publish
    from validate_model.api.repairing import repair
    from validate_model.api.sweep import validate_many
    from validate_model.api.validation import validate
    from validate_model.runtimes.pool import close
    from validate_model.schema.errors import PublishError, UsageError, ValidationFailed
    from validate_model.schema.results import Finding, Result

__version__ = "0.1.0"
__all__ = [
    "Finding",
    "PublishError",
    "Result",
    "UsageError",
    "ValidationFailed",
    "close",
    "dry_run",
    "publish",
    "repair",
    "schema",
    "validate",
    "validate_many",
]

# Every pytest run imports this module through the plugin, so names load on first use.
_MODULE_OF = {
    "Finding": "schema.results",
    "PublishError": "schema.errors",
    "Result": "schema.results",
    "UsageError": "schema.errors",
    "ValidationFailed": "schema.errors",
    "close": "runtimes.pool",
    "dry_run": "api.dry_running",
    "publish": "api.publishing",
    "repair": "api.repairing",
    "validate": "api.validation",
    "validate_many": "api.sweep",
}


def __getattr__(name: str) -> Any:
    if name == "schema":
        return importlib.import_module(f"{__name__}.schema")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
