"""Rules for a model whose outputs differ from transformers', or differ with a KV cache."""

from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.blame.differences import ProcessorDiffers
from validate_model.analysis.twin.divergences import (
    Divergence,
    OtherEpsilon,
    SelfDisagreement,
    TwinCompared,
)
from validate_model.rules.rule import Claim, Rule
from validate_model.runtimes.registry import Runtime
from validate_model.schema.problems import dotted, show_value
from validate_model.schema.snapshot import PREPROCESSOR

REFERENCE_DIVERGES = Rule(
    "reference-diverges",
    "error",
    "wrong-output",
    "Given the same weights and input, a module computes otherwise than in transformers.",
    "Compare the module's code with transformers'; until it is fixed, use transformers.",
    blame=None,
)


def _describe_error(error: float) -> str:
    return "is not finite" if error >= 1e3 else f"is off by {error:.2g} (relative L2)"


@REFERENCE_DIVERGES.superseding("loss-near-chance", "conversion-diverges", "cache-diverges")
def module_differs_from_transformers(found: Divergence, runtime: Runtime) -> Iterator[Claim]:
    where = "on a tiny copy with random weights"
    if found.noise is not None:
        beside = f", beside {found.source}" if found.source else ""
        where = f"on the real weights{beside}, where rounding explains {found.noise:.2g}"
    start = f"from position {found.position}"
    if found.window:
        start += f", which stands for the end of the window ({found.window:,} tokens)"
    message = (
        f"`{found.module}` gets the same input in {runtime.name} and in transformers, but its "
        f"output {_describe_error(found.error)}, and the logits by {found.logits_error:.2g}, "
        f"{start}, even without a cache; measured {where}"
    )
    if found.cure:
        message += f". With `{dotted(found.cure[0])}` as {show_value(found.cure[1])} the two agree"
    fix = f"Report it to {runtime.name}, or fix that module; until then, use transformers."
    if found.noise is not None:
        fix = "A tiny copy with random weights agrees, so look at this module's tensors"
        fix += (
            ", and convert the source again." if found.source else ", and at how they are loaded."
        )
    in_file = found.model_file if found.built_in != "same" else None
    if in_file:
        fix = f"Fix that module in `{in_file}`, the repo's `model_file`."
        if found.built_in == "agrees":
            fix += f" Or remove that key: {runtime.name}'s own module agrees with transformers."
    yield Claim(message, fix, in_file, found.module)


@REFERENCE_DIVERGES.superseding("loss-near-chance", "cache-diverges")
def cached_step_differs_from_transformers(
    own: SelfDisagreement, runtime: Runtime, twin: TwinCompared
) -> Iterator[Claim]:
    if twin.agrees and own.mismatch.kind == "cache":
        claim = _cache_mismatch_claim(own, runtime)
        yield replace(claim, message=f"{claim.message}; a whole pass agrees with transformers")


@REFERENCE_DIVERGES.check
def norm_has_another_epsilon(found: OtherEpsilon, runtime: Runtime) -> Iterator[Claim]:
    message = (
        f"`{found.module}` has another epsilon in {runtime.name} than in transformers: for an "
        f"input of about 0.001, its output {_describe_error(found.error)}; measured on a tiny copy"
    )
    if code := found.model_file:
        fix = f"Pass the config's epsilon to that norm in `{code}`, the repo's `model_file`."
        yield Claim(message, fix, code, found.module)
    else:
        fix = "Nothing, unless that norm's inputs are so small; --depth weights compares them."
        yield Claim(message, fix, subject=found.module, severity="info", effect="none")


CACHE_DIVERGES = Rule(
    "cache-diverges",
    "error",
    "wrong-output",
    "The model disagrees with itself: a cached step differs from the same position computed "
    "without a cache, or a later token changes an earlier one.",
    "Fix the module's use of the cache, its offset or its mask.",
    blame=None,
)


def _cache_mismatch_claim(own: SelfDisagreement, runtime: Runtime) -> Claim:
    mismatch = own.mismatch
    if mismatch.kind == "cache":
        message = (
            f"`{mismatch.module}` goes wrong only in the cached step: at position "
            f"{mismatch.position}, "
            f"the logits are {mismatch.error:.2g} (relative L2) from those computed without a cache"
        )
    else:
        message = (
            f"in `{mismatch.module}` a later token changes an earlier one, which moves the logits "
            "by "
            f"{mismatch.error:.2g} (relative L2)"
        )
    if own.window:
        message += f"; this happens only past the window of {own.window:,} tokens"
    part = "use of the cache and its offset" if mismatch.kind == "cache" else "causal mask"
    fix = f"Report it to {runtime.name}, or fix that module's {part}."
    if own.model_file:
        fix = f"Fix that module's {part} in `{own.model_file}`, the repo's `model_file`."
    return Claim(message, fix, own.model_file, mismatch.module)


@CACHE_DIVERGES.superseding("loss-near-chance")
def model_disagrees_with_itself(own: SelfDisagreement, runtime: Runtime) -> Iterator[Claim]:
    yield replace(_cache_mismatch_claim(own, runtime), severity="warning" if own.window else None)


@REFERENCE_DIVERGES.check
def processor_differs_from_transformers(
    found: ProcessorDiffers, runtime: Runtime
) -> Iterator[Claim]:
    message = f"in {runtime.name}, {found.what} as transformers' does"
    fix = f"Try a later release of {runtime.name}, or resize the image before it is given."
    yield Claim(message, fix, PREPROCESSOR, PREPROCESSOR, severity="warning")
