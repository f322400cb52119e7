"""Compare what the config means with what the runtime built from it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.diagnosis.safe_edits import (
    Changes,
    is_attested,
    keeps_meaning,
    stated_values,
)
from validate_model.analysis.meaning import ignored_keys, rope
from validate_model.analysis.meaning.ignored_keys import IgnoredKey, OtherDefault
from validate_model.analysis.repo.key_names import (
    is_inert,
    is_rope_key,
    is_synonym,
    lookup,
    text_section,
)
from validate_model.analysis.workers import Workers
from validate_model.schema.config import ModelConfig
from validate_model.schema.config_reading import parse_values
from validate_model.schema.problems import dotted, value_at, with_changes
from validate_model.worker.protocol import LazyLoad, Meaning


@dataclass(frozen=True)
class RopeMisread:
    """A difference between the RoPE that the runtime applies and the RoPE in the config.

    ``cure`` is a config edit that reduces the difference, and ``remains`` is the difference left
    after that edit.
    """

    subject: str
    difference: rope.RopeDifference
    # True if transformers has the architecture, or if a config edit shows that the runtime reads
    # the setting.
    confirmed: bool
    cure: Changes | None = None
    certain: bool = False
    remains: rope.RopeDifference | None = None


class MisreadSearch:
    """Finds the config settings that the runtime reads differently from transformers.

    Each correcting edit is applied before the next check, so that one cause is reported once.
    """

    def __init__(self, workers: Workers, load: LoadResult) -> None:
        self._workers, self.job, self._built = workers, load.job, load.attempt
        self._section = text_section(load.job.config)

    def misreads(self) -> Iterator[OtherDefault | RopeMisread | IgnoredKey]:
        """Yield each setting that the runtime applies differently from transformers."""
        meaning = self._workers.transformers.meaning(self.job.config)
        if meaning:
            yield from self._differing_defaults(meaning)
            yield from self._unwanted_rope(meaning)
        if not meaning or "rope_parameters" in meaning.used:
            yield from self._rope_misreads(meaning)
        if meaning:
            yield from self._ignored_keys(meaning)

    def _lazy_load_with(self, changes: Changes) -> LazyLoad:
        return self._workers.worker.lazy_load(
            replace(self.job, config=with_changes(self.job.config, changes))
        )

    def _builds_another_model(self, other: LazyLoad) -> bool:
        return (self._built.behaviour, self._built.parameters) != (
            other.behaviour,
            other.parameters,
        )

    def _apply_edit(self, meaning: Meaning | None, changes: Changes, after: LazyLoad) -> bool:
        """Apply a config edit for the later checks, and return whether it is safe to write."""
        certain = keeps_meaning(self._workers, meaning, self.job.config, changes)
        self.job, self._built = (
            replace(self.job, config=with_changes(self.job.config, changes)),
            after,
        )
        return certain

    def _differing_defaults(self, meaning: Meaning) -> Iterator[OtherDefault]:
        config, used = self.job.config, self._built.settings
        absent = {
            key: value
            for key, value in _differing_settings(self._built, meaning.values).items()
            if not (is_rope_key(key) or is_inert(key) or isinstance(value, dict))
            if value_at(config, (*self._section, key)) is None
            # Skip a key whose top-level value the runtime uses: that value is the author's, even
            # though transformers ignores it.
            if config.get(key) is None or config[key] != used[key]
            # The runtime derives `head_dim` and `num_key_value_heads` as transformers does, or the
            # tensor shapes would not have fitted.
            if not (used[key] is None and key in ("head_dim", "num_key_value_heads"))
        }
        for key, value in absent.items():
            for place in dict.fromkeys((self._section, ())):
                before, after = self._built, self._lazy_load_with({(*place, key): value})
                # An edit must not drop `lm_head`: transformers keeps a stored head even where it
                # ties the embeddings by default.
                if (
                    after.clean
                    and self._builds_another_model(after)
                    and after.has_head >= before.has_head
                ):
                    certain = self._apply_edit(meaning, {(*place, key): value}, after)
                    certain = certain and is_attested((*place, key), value, config, meaning, used)
                    gains_head = after.has_head and not before.has_head
                    # Without the weights, a missing `lm_head` cannot be told from a discarded one.
                    certain = certain and not (gains_head and self.job.tensors is None)
                    heads = tuple(
                        n for n in self.job.tensors or () if gains_head and "lm_head" in n
                    )
                    yield OtherDefault((*place, key), value, before.settings[key], heads, certain)
                    break

    def _unwanted_rope(self, meaning: Meaning) -> Iterator[OtherDefault]:
        """Yield a difference if the runtime applies RoPE to a hybrid model that has none."""
        path = (*self._section, key := "position_embedding_type")
        if key in meaning.used and meaning.values.get(key, "rope") is None:
            after = self._lazy_load_with({path: "nope"})
            if after.clean and self._builds_another_model(after):
                certain = self._apply_edit(meaning, {path: "nope"}, after)
                yield OtherDefault(path, "nope", "rope", certain=certain)

    def _rope_misreads(self, meaning: Meaning | None) -> Iterator[RopeMisread]:
        config = self.job.config
        stated = parse_values(config).text
        # Where transformers lacks the architecture, the values in config.json are the reference.
        meant = (
            _config_as_transformers_reads_it(meaning)
            if meaning and _transformers_keeps_rope_settings(meaning, stated)
            else stated
        )
        partial = meaning is not None and "partial_rotary_factor" in meaning.used

        def compare(attempt: LazyLoad, meant: ModelConfig = meant) -> rope.RopeDifference | None:
            uses = attempt.behaviour.ropes if attempt.behaviour else ()
            if not uses and attempt.behaviour:
                return rope.base_difference(meant, attempt.settings, attempt.behaviour.constants)
            return rope.find_rope_difference(meant, uses, partial=partial)

        if (differs := compare(self._built)) is None:
            return
        # Where transformers ignores the author's `rope_theta` and uses its own default, a runtime
        # that uses the author's value is right.
        bases = stated_values(config, "rope_theta")
        if meaning and meant.rope_theta is not None and meant.rope_theta not in bases:
            authored = (
                with_changes(meaning.values, {("rope_parameters", "rope_theta"): b}) for b in bases
            )
            if any(compare(self._built, parse_values(values)) is None for values in authored):
                return
        path = stated._path_of("rope_parameters", differs.key)
        if isinstance(stated.rope_parameters, dict) or value_at(config, path) is None:
            path = stated._path_of("rope_parameters") if stated.rope_parameters else (differs.key,)
        elif differs.key == "rope_type":
            path = path[:-1]
        values = meaning.values if meaning else meant.model_dump(exclude_none=True)
        for changes in _candidate_rope_edits(config, self._built, values):
            after = self._lazy_load_with(changes)
            if after.clean and (left := compare(after)) != differs:
                # Only a full correction is safe to write, since the right rope base with the wrong
                # scaling can be further off than both wrong.
                certain = self._apply_edit(meaning, changes, after) and (
                    left is None or left.limited
                )
                yield RopeMisread(dotted(path), differs, True, changes, certain, left)
                return
        yield RopeMisread(dotted(path), differs, confirmed=meaning is not None)

    def _ignored_keys(self, meaning: Meaning) -> Iterator[IgnoredKey]:
        built, section = self._built, self._section
        if built.behaviour is None:
            return
        stated = value_at(self.job.config, section)
        for unseen in ignored_keys.unseen_keys(meaning, built.behaviour):
            if stated.get(unseen.key, unseen.meant) != unseen.meant:
                # transformers converts this key's value, so the stated value would not be in the
                # trace.
                continue
            if unseen.key == "use_bidirectional_attention" and not self.job.generates:
                # For an encoder, the tiny test copy checks which tokens attend to each other.
                continue
            if isinstance(unseen.meant, bool) and unseen.key in built.settings_read:
                # The model's code reads this flag, but only in a part that this config switches
                # off.
                continue
            if isinstance(unseen.meant, int | float) and unseen.key in built.folded:
                continue
            # The runtime may read the setting under another name, or from the other config level
            # (top level or text section).
            fields = [k for k in built.settings if k == unseen.key or is_synonym(k, unseen.key)]
            changes = {(*place, key): unseen.other for key in fields for place in (section, ())}
            if changes and self._builds_another_model(self._lazy_load_with(changes)):
                continue
            synonyms = (key for key in stated if is_synonym(key, unseen.key))
            spelt = unseen.key if unseen.key in stated else next(synonyms, unseen.key)
            yield IgnoredKey(dotted((*section, spelt)), unseen)
        if layers := ignored_keys.window_layers_differ(meaning, built.behaviour):
            yield IgnoredKey(dotted((*section, layers.key)), layers)


def _differing_settings(built: LazyLoad, values: dict[str, Any]) -> dict[str, Any]:
    """Map each setting on which the runtime and transformers differ to transformers' value."""
    found = {}
    for key, used in built.settings.items():
        try:
            if (value := lookup(key, values, built.settings)) is not None and value != used:
                found[key] = value
        except KeyError:
            continue
    return found


def _candidate_rope_edits(
    config: dict[str, Any], built: LazyLoad, values: dict[str, Any]
) -> list[Changes]:
    """List edits that write the rope settings where the runtime reads them."""
    section = text_section(config)
    meant = _differing_settings(built, values)
    hoisted = {
        (*section, key): value
        for key, value in meant.items()
        if is_rope_key(key) and not isinstance(value, bool)
    }
    base = value_at(values, ("rope_parameters", "rope_theta"))
    for key, block in value_at(config, section).items():
        if (
            isinstance(block, dict)
            and "rope_theta" in block
            and not is_rope_key(key)
            and key in built.settings
            and base
        ):
            hoisted[(*section, key, "rope_theta")] = base
    unscaled = {path: value for path, value in hoisted.items() if path[-1] != "rope_scaling"}
    if unscaled != hoisted:
        # transformers lets `rope_scaling` replace `rope_parameters` whole, so the base and the
        # partial factor must be written beside that block.
        for key in ("rope_theta", "partial_rotary_factor"):
            if (value := value_at(values, ("rope_parameters", key))) is not None:
                hoisted[(*section, key)] = value
    cures = [hoisted] if unscaled == hoisted else [hoisted, unscaled]
    cures = [
        {p: _merge_into_block(value_at(config, p), v) for p, v in cure.items()} for cure in cures
    ]
    cures = [{p: v for p, v in cure.items() if value_at(config, p) != v} for cure in cures]
    return [cure for cure in cures if cure]


def _merge_into_block(stated: Any, meant: Any) -> Any:
    """Merge the intended values into a block of the config, keeping the block's other keys."""
    if not (isinstance(stated, dict) and isinstance(meant, dict)):
        return meant
    return stated | {key: _merge_into_block(stated.get(key), value) for key, value in meant.items()}


def _config_as_transformers_reads_it(meaning: Meaning) -> ModelConfig:
    values = dict(meaning.values)
    # transformers has copied `partial_rotary_factor` into each layer type that has one, so a layer
    # type without it rotates the whole head.
    if isinstance(value_at(values, ("rope_parameters", "full_attention")), dict):
        values.pop("partial_rotary_factor", None)
    return parse_values(values)


def _transformers_keeps_rope_settings(meaning: Meaning, stated: ModelConfig) -> bool:
    """Whether transformers keeps the per-layer rope settings, which a null `rope_scaling` drops."""
    is_by_layer = isinstance(stated.rope_parameters, dict)
    return not is_by_layer or meaning.values.get("rope_parameters") is not None
