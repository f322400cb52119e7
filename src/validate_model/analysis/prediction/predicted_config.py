"""Predict how a runtime reads a config: which rope settings and keys it refuses or ignores."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from validate_model.analysis.meaning import ignored_keys
from validate_model.analysis.meaning.ignored_keys import IgnoredKey, OtherDefault, UnseenKey
from validate_model.analysis.prediction.typed_decoding import Decoded
from validate_model.analysis.repo.key_names import is_inert
from validate_model.runtimes.profile import Field, Prediction, RopeSupport
from validate_model.schema.config import ModelConfig
from validate_model.schema.errors import MissCode
from validate_model.schema.problems import KeyPath, dotted, value_at
from validate_model.schema.results import Effect, Severity
from validate_model.worker.protocol import Meaning


@dataclass(frozen=True)
class NotKnown:
    """Something that a runtime's profile cannot predict, so the repo cannot be said to pass."""

    reason: str
    code: MissCode = "not-known"


@dataclass(frozen=True)
class DecodedConfig:
    """A config as one runtime reads it. ``section`` is where the language model's keys are."""

    runtime: str
    facts: Prediction
    architecture: str
    raw: dict[str, Any]
    section: KeyPath
    decoded: Decoded
    meant: ModelConfig
    meaning: Meaning | None
    # Whether the runtime builds the config's vision tower, and not the text model alone.
    sees_images: bool
    # Keys of the wrong type that an executed runtime fails on too.
    known_bad: frozenset[str | None] = frozenset()

    @property
    def fields(self) -> dict[str, Field]:
        return self.decoded.fields.get((), {}) | self.decoded.fields.get(self.section, {})

    def stated(self, key: str) -> Any:
        """Return a key's value in config.json, from the section where the runtime reads it."""
        place = self.section if key in self.decoded.fields.get(self.section, {}) else ()
        return value_at(self.raw, (*place, key))

    def name(self, key: str) -> str:
        """Return a language model key's dotted path, such as ``text_config.rope_theta``."""
        return dotted((*self.section, key))


@dataclass(frozen=True)
class RefusedScaling:
    """A rope scaling block on which a predicted runtime fails."""

    key: str
    kind: str | None
    lacking: tuple[str, ...]
    aborts: bool
    support: RopeSupport


@dataclass(frozen=True)
class LostRope:
    """A rope setting that a predicted runtime does not apply.

    ``scaling`` is the scaling type that it ignores. ``bases`` are the config's `rope_theta` and the
    one that the runtime uses.
    """

    scaling: str | None
    bases: tuple[float, float] | None = None


def rope_outcomes(config: DecodedConfig) -> Iterator[RefusedScaling | LostRope | NotKnown]:
    """Yield the rope settings that a predicted runtime refuses or ignores."""
    ropes = config.meant.rope_parameters
    rope = ropes.get("full_attention") if isinstance(ropes, dict) else ropes
    if rope is None or (config.meaning and "rope_parameters" not in config.meaning.used):
        return
    names = {config.architecture, "*"}
    support = next((s for s in config.facts.rope if names & set(s.architectures)), None)
    kind, applied = str(getattr(rope, "rope_type", "default")), "default"
    if support is None and kind not in ("default", "mrope"):
        yield NotKnown(
            f"whether {config.runtime} applies `{kind}` rope to this architecture is not known"
        )
        applied = kind
    elif support and support.key and isinstance(block := config.stated(support.key), dict):
        block = layered if isinstance(layered := block.get("full_attention"), dict) else block
        outcome = _applied_scaling(config.name(support.key), support, block)
        if isinstance(outcome, RefusedScaling):
            yield outcome
            return
        applied = "longrope" if outcome == "su" else outcome
    lost = None if kind in ("default", "mrope", applied) else kind
    meant = used = rope.rope_theta
    if not ("rope_parameters" in config.fields and config.stated("rope_parameters")):
        field = config.fields.get("rope_theta")
        used = (
            config.stated("rope_theta") or field.default
            if field
            else config.facts.assumes.get("rope_theta")
        )
    if isinstance(meant, int | float) and not isinstance(used, int | float):
        yield NotKnown(f"which rope base {config.runtime} uses for this config is not known")
    elif (
        isinstance(meant, int | float)
        and isinstance(used, int | float)
        and not math.isclose(used, meant, rel_tol=1e-6)
    ):
        yield LostRope(lost, (meant, used))
    elif lost:
        yield LostRope(lost)


def _applied_scaling(key: str, support: RopeSupport, block: dict[str, Any]) -> str | RefusedScaling:
    kind = next((str(block[word]) for word in support.spellings if word in block), None)
    needed = (k for group in ("*", kind) for k in support.needs.get(group or "", ()))
    lacking = tuple(k for k in needed if k not in block)
    outcome = support.untyped if kind is None else support.exceptions.get(kind, support.otherwise)
    if not lacking and kind in support.applied:
        return str(kind)
    if not lacking and outcome == "ignored":
        return "default"
    return RefusedScaling(key, kind, lacking, outcome == "abort", support)


def unread_keys(config: DecodedConfig) -> Iterator[IgnoredKey | OtherDefault]:
    """Yield the output-changing keys that a predicted runtime ignores or defaults differently."""
    meaning, fields, policy = config.meaning, config.fields, config.facts.tensors
    if meaning is None:
        return
    values = {key: v for key, v in meaning.values.items() if key in meaning.used and v is not None}
    unread = {key: value for key, value in values.items() if key not in fields}

    def ignored(
        key: str, in_use: str, effect: Effect | None = None, severity: Severity = "error"
    ) -> IgnoredKey:
        return IgnoredKey(
            config.name(key), UnseenKey(key, values[key], None, in_use, severity), effect
        )

    activations = [key for key in ("hidden_act", "hidden_activation") if key in values]
    if activations and not fields.keys() & {"hidden_act", "hidden_activation"}:
        key: str = activations[0]
        usual = str(config.facts.assumes.get("hidden_act") or meaning.defaults.get(key))
        if ignored_keys.activation_family(str(values[key])) != ignored_keys.activation_family(
            usual
        ):
            yield ignored(key, usual)
    for key, in_use in _ignored_limit_keys(unread, fields, meaning):
        yield ignored(key, in_use, severity="warning")
    for key in ("attention_bias", "mlp_bias"):
        if (
            unread.get(key) is True
            and meaning.defaults.get(key) is False
            and not any("bias" in k for k in fields)
            and config.architecture not in policy.always_biased
        ):
            yield ignored(key, "no biases", "crash" if policy.unexpected == "crash" else None)
    hidden, heads = config.meant.hidden_size, config.meant.num_attention_heads
    if isinstance(hidden, int) and isinstance(heads, int) and heads > 0:
        derived = hidden // heads
        if unread.get("head_dim", derived) != derived and not config.meant.kv_lora_rank:
            yield ignored("head_dim", str(derived), policy.sizes.get("head_dim", "crash"))
    yield from _other_defaults(config, values)


def _ignored_limit_keys(
    unread: dict[str, Any], fields: dict[str, Field], meaning: Meaning
) -> Iterator[tuple[str, str]]:
    """Yield each unread key that only sets a limit, and what the runtime does without it."""
    if (
        "sliding_window" in unread
        and ignored_keys.window_matters("sliding_window", meaning)
        and not any("window" in key for key in fields)
    ):
        yield "sliding_window", "full attention past that length"
    if "final_logit_softcapping" in unread:
        yield "final_logit_softcapping", "no cap"


def _other_defaults(config: DecodedConfig, values: dict[str, Any]) -> Iterator[OtherDefault]:
    """Yield the absent keys for which the runtime's default is not the value that is meant."""
    for key, spec in config.fields.items():
        if (
            spec.default is not None
            and all(config.stated(k) is None for k in (key, *spec.aliases))
            and values.get(key, spec.default) != spec.default
            and not is_inert(key)
            and not re.search("tie_|_size$", key)
        ):
            yield OtherDefault((*config.section, key), values[key], spec.default)
