"""Find silent differences in output between the tested release and the shipped release."""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from validate_model.analysis.blame import differences
from validate_model.analysis.blame.differences import ReleaseDifference
from validate_model.analysis.blame.variations import without_key
from validate_model.analysis.commands.outcomes import Generated
from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo.key_names import text_section
from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.analysis.twin.shrinking import WINDOW, ordinary_ids
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stages import passage, weights
from validate_model.pipeline.stages.memory import build_of
from validate_model.pipeline.stages.own_twin import twin_config
from validate_model.runtimes.registry import Runtime
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.phrasing import quote_names
from validate_model.schema.problems import KeyPath, value_at

_MAX_KEYS_TRIED = 6
# Tolerance for the median relative error between two releases' log-probabilities, on the real
# weights. 16-bit rounding alone gives about 0.02.
_ROUNDING_TOLERANCE = {"float32": 0.02, "float16": 0.15, "bfloat16": 0.15}


def silent_differences(
    session: Session, tested: Evidence, shipped: Evidence
) -> Iterator[ReleaseDifference]:
    """Yield the first difference in each of: model outputs, processor, tokenizer and command."""
    version = str(shipped[Runtime].version)
    if not all(needs.model_loads(run) and run[LoadResult].works for run in (tested, shipped)):
        return
    for compare in (
        _model_differences,
        _processor_differences,
        _tokenizer_differences,
        _command_differences,
    ):
        # These comparisons are optional, so one that cannot run is dropped silently.
        with contextlib.suppress(CannotCheck, StopIteration):
            subject, what = next(compare(session, tested, shipped))
            yield ReleaseDifference(what, subject, version)


def _command_differences(_: Session, *runs: Evidence) -> Iterator[tuple[str, str]]:
    """Compare the prompt and image sizes that the command fed to the model in each release."""
    one, other = (run.get(Generated) for run in runs)
    if not (one and other):
        return
    command = one.command.name
    if one.pixel_values != other.pixel_values:
        given = f"{one.pixel_values:,} pixel values, and not {other.pixel_values:,}"
        yield (
            command,
            f"with these flags, {command} resizes or drops its images, and gives the model {given}",
        )
    elif one.prompt_tokens != other.prompt_tokens:
        given = f"{one.prompt_tokens:,} tokens, and not {other.prompt_tokens:,}"
        yield command, f"with these flags, {command} renders its prompt as {given}"


def _tokenizer_differences(_: Session, *runs: Evidence) -> Iterator[tuple[str, str]]:
    one, other = (needs.usable_tokenizer(run) for run in runs)
    if one and other:
        yield from differences.texts_differ(one, other, tuple(r[Tokenizer].chat for r in runs))


def _processor_differences(session: Session, *runs: Evidence) -> Iterator[tuple[str, str]]:
    if all(run[LoadResult].stated.with_images for run in runs):
        made = [
            session.workers(run).worker.processed_images(run[LoadResult].stated) for run in runs
        ]
        if what := differences.pixels_differ(*made):
            yield "preprocessor_config.json", what


def _model_differences(session: Session, *runs: Evidence) -> Iterator[tuple[str, str]]:
    if not runs[0][Runtime].task.generates:
        return
    with contextlib.suppress(CannotCheck):
        yield from _on_twins(session, *runs)
    if all(map(needs.forward_pass_is_finite, runs)):
        yield from _on_real_weights(session, *runs)


def _on_twins(session: Session, tested: Evidence, shipped: Evidence) -> Iterator[tuple[str, str]]:
    """Compare a tiny copy of the model in both releases, and look for the config key at fault."""
    stated = shipped.plus(replace(shipped[LoadResult], job=shipped[LoadResult].stated))
    config = twin_config(session, stated, gently=False, keeps_ids=True)[0]
    with_images = all(run[LoadResult].stated.with_images for run in (tested, shipped))

    def difference(config: dict[str, Any]) -> str | None:
        ids, prints = ordinary_ids(config, WINDOW + 8), []
        for run in (tested, shipped):
            twin = replace(run[LoadResult].stated, config=config, tensors=None, is_twin=True)
            twin = replace(twin, with_images=with_images, has_processor=with_images)
            prints.append(session.workers(run).worker.twin_fingerprint(twin, ids))
        return differences.twins_differ(*prints)

    if not (what := difference(config)):
        return
    for path in _suspect_config_keys(config, tested, shipped)[:_MAX_KEYS_TRIED]:
        with contextlib.suppress(CannotCheck):
            if not difference(without_key(config, path)):
                name = ".".join(map(str, path))
                yield name, f"{what}. Without {quote_names([name])} in the config, the two agree"
                return
    yield "model_type", what


def _suspect_config_keys(config: dict[str, Any], *runs: Evidence) -> list[KeyPath]:
    """List the config keys that may explain a difference between the two releases.

    Keys that the releases parse or read differently come first, then bool, dict and float keys.
    """
    old, new = (run[LoadResult].attempt for run in runs)
    section = text_section(config)

    def unlikeliness(key: str) -> tuple[bool, bool]:
        is_alike = old.settings.get(key) == new.settings.get(key)
        return is_alike and (key in old.settings_read) == (
            key in new.settings_read
        ), "rope" not in key

    stated = value_at(config, section)
    keys = [key for key in stated if key in new.settings and key != "model_type"]
    # Skip a size that both releases parse alike: removing it works only if its default happens to
    # fit.
    keys = [k for k in keys if not unlikeliness(k)[0] or type(stated[k]) in (bool, dict, float)]
    return [(*section, key) for key in sorted(keys, key=unlikeliness) if stated[key] is not None]


def _on_real_weights(session: Session, *runs: Evidence) -> Iterator[tuple[str, str]]:
    """Compare the real weights' outputs, which also shows a fault in how they are converted."""
    # Imported here because these modules load NumPy, which most checks do not need.
    from validate_model.analysis.twin.output_distance import centred
    from validate_model.analysis.twin.traces import distance, errors_by_row

    ids = weights.prompt_ids(runs[1])[0]
    old, new = (passage.scored(session, run, run[LoadResult].stated, ids) for run in runs)
    error = statistics.median(errors_by_row(centred(old.logprobs), centred(new.logprobs)))
    if error > (bound := _ROUNDING_TOLERANCE[build_of(runs[1][LoadResult]).dtype]):
        apart = (n for n, a in old.states.items() if (distance(a, new.states.get(n)) or 0) > bound)
        place = f", from `{layer}` on" if (layer := next(apart, None)) else ""
        yield (
            "model_type",
            (f"the repo's own weights give other logits (relative error {error:.2g}){place}"),
        )
