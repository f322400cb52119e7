"""The worker's entry script: imports this folder as a package, without adding to ``sys.path``."""

import importlib
import importlib.util
import os
import sys

_PACKAGE = "validate_model_worker"

if __name__ == "__main__":
    folder = os.path.dirname(os.path.realpath(__file__))  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    spec = importlib.util.spec_from_file_location(_PACKAGE, f"{folder}/__init__.py")
    assert spec is not None
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    try:
        importlib.import_module(f"{_PACKAGE}.server").main(*sys.argv[1:])
    finally:
        os._exit(0)
