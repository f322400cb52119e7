"""Patches that let a runtime's command run without weights, and stop it writing or uploading."""

import contextlib
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from ..protocol import Refused
from ..protocol.commands import Invocation
from .hooks import intercepting
from .patching import patched


@contextmanager
def keeping_saved_arrays() -> Iterator[dict[str, dict[str, mx.array]]]:
    """Stub MLX's save functions, and collect the lazy arrays by file name without evaluating."""
    saved: dict[str, dict[str, mx.array]] = {}

    def save(file: Any, arrays: dict[str, mx.array], *_: Any, **__: Any) -> None:
        Path(file).touch()
        saved[Path(file).name] = dict(arrays)

    def save_gguf(native: Any, file: Any, arrays: dict[str, mx.array], *more: Any) -> None:
        # The real writer checks the path and the metadata, and refuses weights that were freed.
        native(file, {name: array for name, array in arrays.items() if not array.size}, *more)

    with (
        patched(mx, "save_safetensors", save),
        intercepting(mx, "save_gguf", save_gguf),
    ):
        yield saved


def utilities_of(module: Any) -> Any:
    """The ``utils`` module of a command's package, which has its loaders."""
    return importlib.import_module(f"{module.__name__.partition('.')[0]}.utils")


def loading_model(utils: Any, load: Callable[..., Any]) -> Any:
    """Intercept the one function through which every command gets its model."""
    return intercepting(utils, "load_model", load)


def as_loaded(utils: Any, model: Any, folder: Path) -> Any:
    """Mimic ``load_model``'s return value: ``(model, config)`` in mlx-lm, else the model."""
    return (model, utils.load_config(folder)) if utils.__name__.startswith("mlx_lm") else model


def loading_text(utils: Any, tokenizer: Any) -> Any:
    """Patch the loader to return an already loaded tokenizer or processor, or a stub for None."""
    name = "load_tokenizer" if utils.__name__.startswith("mlx_lm") else "load_processor"
    given = SimpleNamespace(save_pretrained=lambda _: None) if tokenizer is None else tokenizer
    return patched(utils, name, lambda *_, **__: given)


def resolve_model(utils: Any, name: str) -> None:
    """Resolve a model's path or Hub id with the runtime's own code, whose errors propagate."""
    resolve = getattr(utils, "_download", None) or getattr(utils, "get_model_path", None)
    # mlx-lm 0.26 to 0.27 also fetches the model card here. That refusal is ignored, since the
    # converter looks the card up itself.
    if resolve and not Path(name).exists():
        with contextlib.suppress(Refused):
            resolve(name)


def keep_to_the_model(settings: Any, invocation: Invocation, *, trusted: bool) -> None:
    """Disable uploads, trackers, calibration and extra processes in a command's settings."""
    values = vars(settings)
    changes = {
        **dict.fromkeys(("upload_repo", "report_to", "wandb", *invocation.switched_off)),
        "quant_method": "rtn",
        "mtp": False,
        "trust_remote_code": trusted and values.get("trust_remote_code"),
    }
    values.update({key: value for key, value in changes.items() if values.get(key)})


def unusable_trackers(settings: Any) -> tuple[str, ...]:
    """List the ``--report-to`` trackers that mlx-lm does not know, or that are not installed."""
    callbacks = importlib.import_module("mlx_lm.tuner.callbacks")
    names = (
        name.strip().lower() for name in str(getattr(settings, "report_to", "") or "").split(",")
    )
    known = getattr(callbacks, "SUPPORT_CALLBACK", ())
    return tuple(n for n in names if n and not (n in known and getattr(callbacks, n, None)))


def lacking_upload_method(utils: Any) -> str | None:
    """Name an ``HfApi`` method that ``upload_to_hub`` calls but huggingface_hub lacks, if any.

    One such method is missing from huggingface_hub 2.8.
    """
    from huggingface_hub import HfApi

    called = re.findall(r"\bapi\.(\w+)\(", inspect.getsource(utils.upload_to_hub))
    return next((name for name in called if not hasattr(HfApi, name)), None)
