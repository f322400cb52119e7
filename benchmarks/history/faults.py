"""From the runs of releases to the faults that the product ships, each traced to its cause."""

import json
import re

from benchmarks.twins import divergence, was_compared
from fixtures.findings import notable
from fixtures.other_runtimes import configs
from validate_model import validate
from validate_model.runtimes.history import Fault
from validate_model.runtimes.registry import profiles

# A mismatch of tensors has a finding and an explanation of its own, whatever the release.
_OF_TENSORS = re.compile(r"parameters not in model|Missing (\d+ )?parameters|Expected shape")
_CURE = re.compile(r"With `(?:text_config\.)?(\w+)` as .* the two agree")
# On text alone, mlx-vlm runs the cross-attention that transformers skips. With an image they agree.
_WRONG_ONLY_ON_TEXT = ("mllama",)


def _pattern(error):
    text = error.splitlines()[0].partition(": ")[2][:120]
    return re.sub(r"\d+", r"\\d+", re.escape(text).replace("\\ ", " ")) if len(text) > 12 else None


def _a_real_config_agrees(architecture, options):
    """Whether the fault is one of the tiny sizes or of a default, which no real model has."""
    files = [folder / "config.json" for folder in configs.real_folders([architecture])[:1]]
    results = (validate(f, reference=True, **options | {"depth": "config"}) for f in files)
    return any(was_compared(result) and not divergence(result) for result in results)


def _of_wrong_output(runtime, case, run, is_mended):
    """Yield the rule that finds it, or what a twin shows of it, as fields of a fault."""
    if case.logits is None:
        yield from [{"rule": "stop-token"}] * is_mended
        return
    is_converted = case.variation == "converted"
    options = {"runtimes": f"{runtime}@{run.last}", "depth": "headers", "ignore": ["known-issue"]}
    found = notable(validate(case.folder, reference=not is_converted, **options))
    wrong = [finding for finding in found if finding.effect == "wrong-output"]
    twin = next((f for f in wrong if f.rule == "reference-diverges"), None)
    if is_mended:
        yield from ({"rule": rule} for rule in sorted({f.rule for f in wrong if f is not twin}))
    if case.variation == "plain" and twin and _a_real_config_agrees(case.architecture, options):
        return
    if twin and (case.variation == "plain" or wrong == [twin]):
        text = json.loads((case.folder / "config.json").read_bytes())
        text = text.get("text_config") or text
        key = (cure := _CURE.search(twin.message)) and cure[1]
        setting = (
            (key, json.dumps(text[key])) if key in text and case.variation == "plain" else None
        )
        yield {"rule": "known-issue", "module": twin.subject, "setting": setting}
    elif not wrong and (is_mended or is_converted):
        yield {"rule": "known-issue"}


def faults_in(runtime, cases, runs_by_case):
    """Yield the faults that the runs show, but for those that the profile has by hand."""
    by_hand = {kind for issue in profiles()[runtime].issues for kind in issue.architectures}
    for case, runs in zip(cases, runs_by_case, strict=True):
        for place_in_time, run in enumerate(runs, 1):
            later = runs[place_in_time:]
            ends = ("fine", "wrong", "crash") if run.outcome == "absent" else ("fine",)
            mended_in = next((r.since for r in later if r.outcome in ends), None)
            if run.outcome == "absent":
                found = [{"rule": "unsupported-architecture"}] * bool(
                    mended_in and case.variation == "plain"
                )
            elif run.outcome == "crash":
                error = not _OF_TENSORS.search(run.error) and mended_in and _pattern(run.error)
                found = [{"rule": "runtime-failure", "error": error}] * bool(error)
            elif run.outcome == "wrong" and case.architecture not in {
                *by_hand,
                *_WRONG_ONLY_ON_TEXT,
            }:
                found = _of_wrong_output(runtime, case, run, bool(mended_in))
            else:
                found = []
            place = {"architecture": case.architecture, "variation": case.variation}
            span = {"since": run.since, "last": run.last, "mended_in": mended_in}
            yield from (Fault(**place, **span, **fields) for fields in found)
