"""``validate()``: the one entry that every front end calls."""

import os
import traceback
from collections.abc import Callable, Iterable
from dataclasses import replace

from validate_model.api.option_values import make_options
from validate_model.loaders.opening import model_name
from validate_model.loaders.targets import HubRepo, locate
from validate_model.pipeline.run import checked
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.options import Depth, Options
from validate_model.schema.results import Result, unchecked

Name = str | os.PathLike[str]


def validate(
    target: Name,
    *,
    depth: Depth | None = None,
    runtimes: str | Iterable[str] | None = None,
    strict: bool = False,
    ignore: str | Iterable[str] = (),
    trust_remote_code: bool = False,
    against: Name | None = None,
    adapter: Name | None = None,
    base: Name | None = None,
    max_memory: int | str | None = None,
    context_length: int | None = None,
    pre_publish: bool = False,
    timeout: float | None = None,
    python: Name | None = None,
    oldest: bool = False,
    reference: bool = False,
    serving: bool = False,
    need: str | Iterable[str] = (),
    kv_bits: int | None = None,
    kv_group_size: int | None = None,
    draft_model: Name | None = None,
    text: Name | None = None,
    mac: str | int | None = None,
    prefill_step_size: int | None = None,
    fit: bool = False,
    ranks: int | None = None,
    data: Name | None = None,
    progress: Callable[[str], None] | None = None,
) -> Result:
    """Check a model folder, a lone config, a Hub id or a huggingface.co URL.

    The arguments mirror the command's options. Whatever is wrong with the model, or keeps it from
    being checked, is in the result; only a bad argument raises, as ``UsageError``.
    """
    given = {name: value for name, value in locals().items() if name not in ("target", "progress")}
    options = make_options(**given)
    return check(os.fspath(target), options, progress)


def check(
    target: str,
    options: Options,
    progress: Callable[[str], None] | None = None,
    pinned: HubRepo | None = None,
) -> Result:
    return guarded(target, lambda: checked(target, options, progress or (lambda _: None), pinned))


def guarded(target: str, run: Callable[[], Result]) -> Result:
    """Run a check, and turn whatever stops it into a result that is ``incomplete``."""
    try:
        return run()
    except UsageError:
        raise
    except CannotCheck as obstacle:
        return unchecked(target, str(obstacle))
    except OSError as error:
        return unchecked(target, f"this machine refused an operation: {error}")
    except Exception as error:
        if os.environ.get("VALIDATE_MODEL_DEBUG"):
            traceback.print_exc()
        advice = "VALIDATE_MODEL_DEBUG=1 shows where"
        return unchecked(target, f"a bug in validate-model, not in the model: {error!r}; {advice}")


def for_a_copy_of(source: str, options: Options) -> Options:
    """The options with which a repaired copy is checked: it goes by its source's name."""
    return replace(options, copied_from=model_name(locate(source)))
