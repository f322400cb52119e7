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
    """The built model rotates positions otherwise than the config means.

    ``cure`` is an edit that lessens the difference; after it, ``remains`` may be left.
    """

    subject: str
    difference: rope.RopeDifference
    # transformers has the architecture, or an edit shows that the runtime reads the setting.
    confirmed: bool
    cure: Changes | None = None
    certain: bool = False
    remains: rope.RopeDifference | None = None


class MisreadSearch:
    """Finds the settings that the runtime reads otherwise than transformers.

    Each cure is applied before the next check, so that one cause is found once.
    """

    def __init__(self, workers: Workers, load: LoadResult) -> None:
        self._trials, self.job, self._built = workers, load.job, load.attempt
        self._section = text_section(load.job.config)

    def misreads(self) -> Iterator[OtherDefault | RopeMisread | IgnoredKey]:
        """Yield each setting that the runtime applies otherwise than transformers."""
        meaning = self._trials.transformers.meaning(self.job.config)
        if meaning:
            yield from self._defaults(meaning)
            yield from self._unwanted_rope(meaning)
        if not meaning or "rope_parameters" in meaning.used:
            yield from self._rope(meaning)
        if meaning:
            yield from self._ignored_keys(meaning)

    def _rebuilt(self, changes: Changes) -> LazyLoad:
        return self._trials.worker.lazy_load(
            replace(self.job, config=with_changes(self.job.config, changes))
        )

    def _differs(self, other: LazyLoad) -> bool:
        return (self._built.behaviour, self._built.parameters) != (
            other.behaviour,
            other.parameters,
        )

    def _adopt(self, meaning: Meaning | None, changes: Changes, after: LazyLoad) -> bool:
        """Go on with an edit applied, and return whether it is safe to write."""
        certain = keeps_meaning(self._trials, meaning, self.job.config, changes)
        self.job, self._built = (
            replace(self.job, config=with_changes(self.job.config, changes)),
            after,
        )
        return certain

    def _defaults(self, meaning: Meaning) -> Iterator[OtherDefault]:
        config, used = self.job.config, self._built.settings
        absent = {
            key: value
            for key, value in _meant(self._built, meaning.values).items()
            if not (is_rope_key(key) or is_inert(key) or isinstance(value, dict))
            if value_at(config, (*self._section, key)) is None
            # transformers passes over the author's value at the top level, and the runtime uses it.
            if config.get(key) is None or config[key] != used[key]
            # The runtime derives these as transformers does, or the shapes would not have fitted.
            if not (used[key] is None and key in ("head_dim", "num_key_value_heads"))
        }
        for key, value in absent.items():
            for place in dict.fromkeys((self._section, ())):
                before, after = self._built, self._rebuilt({(*place, key): value})
                # transformers itself keeps a stored head, even where its default is to tie.
                if after.clean and self._differs(after) and after.has_head >= before.has_head:
                    certain = self._adopt(meaning, {(*place, key): value}, after)
                    certain = certain and is_attested((*place, key), value, config, meaning, used)
                    gains_head = after.has_head and not before.has_head
                    # Without the weights, a head that is missing cannot be told from one discarded.
                    certain = certain and not (gains_head and self.job.tensors is None)
                    heads = tuple(
                        n for n in self.job.tensors or () if gains_head and "lm_head" in n
                    )
                    yield OtherDefault((*place, key), value, before.settings[key], heads, certain)
                    break

    def _unwanted_rope(self, meaning: Meaning) -> Iterator[OtherDefault]:
        """Yield it if the runtime applies rope to a hybrid model that has no positions."""
        path = (*self._section, key := "position_embedding_type")
        if key in meaning.used and meaning.values.get(key, "rope") is None:
            after = self._rebuilt({path: "nope"})
            if after.clean and self._differs(after):
                certain = self._adopt(meaning, {path: "nope"}, after)
                yield OtherDefault(path, "nope", "rope", certain=certain)

    def _rope(self, meaning: Meaning | None) -> Iterator[RopeMisread]:
        config = self.job.config
        stated = parse_values(config).text
        # Where transformers lacks the architecture, the file's own words are all there is to go by.
        meant = _as_meant(meaning) if meaning and _keeps_rope(meaning, stated) else stated
        partial = meaning is not None and "partial_rotary_factor" in meaning.used

        def compare(attempt: LazyLoad, meant: ModelConfig = meant) -> rope.RopeDifference | None:
            uses = attempt.behaviour.ropes if attempt.behaviour else ()
            if not uses and attempt.behaviour:
                return rope.base_difference(meant, attempt.settings, attempt.behaviour.constants)
            return rope.difference(meant, uses, partial=partial)

        if (differs := compare(self._built)) is None:
            return
        # Where transformers passes over the author's base for its default, the author's counts.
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
        for changes in _rope_cures(config, self._built, values):
            after = self._rebuilt(changes)
            if after.clean and (left := compare(after)) != differs:
                # The right base under the wrong scaling can be further off than both wrong.
                certain = self._adopt(meaning, changes, after) and (left is None or left.limited)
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
                continue  # transformers counts this one in its own way
            if unseen.key == "use_bidirectional_attention" and not self.job.generates:
                continue  # an encoder's twin shows which tokens see each other
            if isinstance(unseen.meant, bool) and unseen.key in built.settings_read:
                continue  # a flag for a part that this config switches off
            if isinstance(unseen.meant, int | float) and unseen.key in built.folded:
                continue
            # The runtime may know the setting by another name, or from the other level.
            fields = [k for k in built.settings if k == unseen.key or is_synonym(k, unseen.key)]
            changes = {(*place, key): unseen.other for key in fields for place in (section, ())}
            if changes and self._differs(self._rebuilt(changes)):
                continue
            synonyms = (key for key in stated if is_synonym(key, unseen.key))
            spelt = unseen.key if unseen.key in stated else next(synonyms, unseen.key)
            yield IgnoredKey(dotted((*section, spelt)), unseen)
        if layers := ignored_keys.window_layers_differ(meaning, built.behaviour):
            yield IgnoredKey(dotted((*section, layers.key)), layers)


def _meant(built: LazyLoad, values: dict[str, Any]) -> dict[str, Any]:
    """Map each of the runtime's settings that differs from transformers' to the value meant."""
    found = {}
    for key, used in built.settings.items():
        try:
            if (value := lookup(key, values, built.settings)) is not None and value != used:
                found[key] = value
        except KeyError:
            continue
    return found


def _rope_cures(config: dict[str, Any], built: LazyLoad, values: dict[str, Any]) -> list[Changes]:
    """List edits that write the rope settings where the runtime reads them."""
    section = text_section(config)
    meant = _meant(built, values)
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
        # transformers takes `rope_scaling` in place of `rope_parameters`, and the rest from
        # outside.
        for key in ("rope_theta", "partial_rotary_factor"):
            if (value := value_at(values, ("rope_parameters", key))) is not None:
                hoisted[(*section, key)] = value
    cures = [hoisted] if unscaled == hoisted else [hoisted, unscaled]
    cures = [{p: _merged(value_at(config, p), v) for p, v in cure.items()} for cure in cures]
    cures = [{p: v for p, v in cure.items() if value_at(config, p) != v} for cure in cures]
    return [cure for cure in cures if cure]


def _merged(stated: Any, meant: Any) -> Any:
    """Merge the values that are meant into a stated block, which keeps its other keys."""
    if not (isinstance(stated, dict) and isinstance(meant, dict)):
        return meant
    return stated | {key: _merged(stated.get(key), value) for key, value in meant.items()}


def _as_meant(meaning: Meaning) -> ModelConfig:
    values = dict(meaning.values)
    # transformers has given each kind of layer its share, so one without it rotates the whole head.
    if isinstance(value_at(values, ("rope_parameters", "full_attention")), dict):
        values.pop("partial_rotary_factor", None)
    return parse_values(values)


def _keeps_rope(meaning: Meaning, stated: ModelConfig) -> bool:
    """False where a null `rope_scaling` makes transformers forget each kind of layer's settings."""
    is_by_layer = isinstance(stated.rope_parameters, dict)
    return not is_by_layer or meaning.values.get("rope_parameters") is not None
