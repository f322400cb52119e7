"""``validate()``: the one entry that every front end calls."""

import os
from collections.abc import Callable, Iterable

from validate_model.api.checking import check
from validate_model.api.option_values import make_options
from validate_model.loaders.model_folders import models_in
from validate_model.schema.errors import CannotCheck
from validate_model.schema.options import DECLARED, Depth
from validate_model.schema.progress import cancellable
from validate_model.schema.request import (
    Request,
)
from validate_model.schema.results import Result, incomplete_result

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
    context_length: int | str | None = None,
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
    mlx: str | None = None,
    explain: str | None = None,
    progress: Callable[[str], None] | None = None,
) -> Result:
    """Check a model folder, a lone config, a Hub id or a huggingface.co URL.

    Whatever is wrong with the model, or keeps it from being checked, is in the result. Only a bad
    argument raises, as ``UsageError``, and whatever ``progress`` raises.

    Args:
        depth: "config", "headers" or "weights". By default, the weights are run if they are on
            disk, and otherwise only their headers are read.
        runtimes: Names such as "mlx-lm", "mlx-lm@0.31" or "all". By default, the one that suits
            the model.
        strict: Whether a warning fails too.
        ignore: The names of rules to leave out.
        trust_remote_code: Whether Python code from the repo may run.
        against: The model that this one was converted or fused from, to compare it with.
        adapter: With ``against``, the adapter that was fused in. Alone, one to try on the target.
        base: The base model of an adapter, in place of the one that it names.
        max_memory: Fail if the predicted peak is more than this, in bytes or as in "12GB".
        context_length: The tokens of the prompt that memory is for, as in "32k"; 4,096 if unset.
        pre_publish: Whether to check what an upload would send, with the publishing rules.
        timeout: The seconds that each step in the runtime may take.
        python: An interpreter or a virtual environment, whose runtime is run in place of ours.
        oldest: Whether to find the oldest release of the runtime from which the repo works.
        reference: Whether to compare the model's outputs with transformers', module by module.
        serving: Whether to try every use of a server, such as tools and batches.
        need: The uses that must work.
        kv_bits: The bits that the KV cache is quantized to.
        kv_group_size: The group size of that quantization; 64 if unset.
        draft_model: The draft model that it is served with.
        text: A file of plain text on which to measure the loss.
        mac: The Mac to answer for, as in "32GB", "M5" or "M4 Pro 24GB"; or "this". Its memory
            sets a limit, and its chip gives the speed.
        prefill_step_size: The tokens of the prompt that are read at a time.
        fit: Whether to find the longest context for each size of Mac and number of bits.
        ranks: The number of Macs that it is split among.
        data: A trainer's JSONL file on whose rows to measure the loss.
        mlx: The release of mlx under the runtime, which is installed with it.
        explain: A traceback, an error message or a symptom to reproduce on this model.
        progress: Called with a line of text as each step starts. If it raises, the check stops,
            its workers end, and the exception reaches the caller.
    """
    given = {name: value for name, value in locals().items() if name in DECLARED}
    name, request = os.fspath(target), Request(make_options(**given))
    if models_in(name) != [name] and not pre_publish:
        reason = "it is a folder of models, and none itself; validate_many checks them all"
        return incomplete_result(name, CannotCheck(reason))
    with cancellable(progress) as report_progress:
        if explain is None:
            return check(name, request, report_progress)
        from validate_model.api.reproducing import reproduce

        return reproduce(explain, name, request, report_progress)
