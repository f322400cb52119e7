"""Each side of the rules whose real cases need torch, the Hub or seconds of work.

Those cases are in the marked tests, beside the stages that find these facts.
"""

from pathlib import Path

import pytest

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo.adapter_layouts import AdapterLosses
from validate_model.analysis.repo.sentence_modules import (
    Module,
    SentencesDiffer,
    SentenceSettings,
    Truncation,
)
from validate_model.analysis.twin.divergences import (
    Comparison,
    Divergence,
    SelfDisagreement,
    TwinCompared,
)
from validate_model.analysis.uses import TriedUse, UseOutcome
from validate_model.loaders.targets import Target
from validate_model.rules.judging import judge
from validate_model.runtimes.registry import resolve
from validate_model.schema.commands import recognise_command
from validate_model.schema.evidence import Evidence
from validate_model.schema.snapshot import Snapshot
from validate_model.schema.workload import Workload
from validate_model.worker.protocol import (
    CacheMismatch,
    EncoderFacts,
    Failure,
    FirstAudio,
    Job,
    LazyLoad,
)

MODULES = (Module("Transformer", ""), Module("Pooling", "1_Pooling"))
JOB = Job("", "mlx_vlm_encoders", {}, {})
LOADS = LoadResult(JOB, JOB, LazyLoad(), works=True)
STEP_DIFFERS = SelfDisagreement(CacheMismatch("cache", "layers.0.attn", 9, 0.3), None)
SERVER = [recognise_command("mlx_lm.server"), Workload()]


def declared(modules=MODULES, prompt=None, unreadable=None):
    return SentenceSettings(modules, "mean", prompt, None, unreadable)


def encodes(pooling="mean", **seen):
    return EncoderFacts(pooling=pooling, bare_pooling=pooling, **seen)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ([declared(), LOADS, encodes(padding_error=1e-6), Truncation(256, 256)], []),
        ([declared(unreadable="modules.json")], ["module-missing"]),
        ([declared((*MODULES, Module("Dense", "2_Dense"))), LOADS], ["module-unsupported"]),
        ([declared(), encodes("cls")], ["pooling-mismatch"]),
        ([declared(), encodes(normalised=True)], ["embedding-normalised"]),
        ([declared((*MODULES, Module("Normalize", ""))), encodes(normalised=True)], []),
        ([declared(prompt="query: "), encodes()], ["prompt-ignored"]),
        ([Truncation(256, 512)], ["truncation-differs"]),
        ([encodes(padding_error=0.05)], ["padding-differs"]),
        ([encodes(after_batch=Failure("trace", "ValueError", "shapes"))], ["later-call-fails"]),
        ([declared(), SentencesDiffer(0.6, 384, 384)], ["embedding-diverges"]),
        ([declared(), SentencesDiffer(0.999, 384, 384)], []),
        ([Comparison("source", 0.4, 0.7, None)], []),
        ([Comparison("source", 1.6, 0.25, None)], ["conversion-diverges"]),
        ([STEP_DIFFERS], ["cache-diverges"]),
        ([STEP_DIFFERS, TwinCompared(agrees=True)], ["reference-diverges"]),
        ([STEP_DIFFERS, Divergence("layers.0.mlp", 0.2, 0.1, 0)], ["reference-diverges"]),
        ([AdapterLosses("--data", 5.9, 4.0)], []),
        ([AdapterLosses("--data", 6.0, 4.0)], ["adapter-harms"]),
        ([FirstAudio(silent=True)], ["audio-silent"]),
        ([FirstAudio()], []),
        ([*SERVER, TriedUse("batch", UseOutcome("wrong", "it differs"))], ["use-at-risk"]),
        ([*SERVER, TriedUse("batch", UseOutcome("absent", "one at a time"))], []),
    ],
)
def test_the_facts_give_just_these_findings(facts, expected):
    target = Target(Path(), Snapshot("model", {}), "weights")
    evidence = Evidence().plus(target, resolve("mlx-vlm"), *facts)
    assert [finding.rule for finding, _ in judge(evidence)] == expected
