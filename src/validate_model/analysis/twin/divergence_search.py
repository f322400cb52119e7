"""Find the module and the config key that make a tiny model copy differ from transformers."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from validate_model.analysis.diagnosis.safe_edits import Changes
from validate_model.analysis.repo.key_names import is_inert, is_rope_key, text_section
from validate_model.analysis.twin.divergences import Divergence, OtherEpsilon
from validate_model.analysis.twin.shrinking import WINDOW, WINDOWS
from validate_model.analysis.twin.twin_runs import TOLERANCE, TwinRun, Twins
from validate_model.schema.errors import CannotCheck
from validate_model.schema.problems import REMOVE, KeyPath, value_at, with_changes
from validate_model.schema.rope import by_layer_type
from validate_model.worker.protocol import Meaning
from validate_model.worker.protocol.towers import is_of_a_vision_tower

# The search is bounded by the number of traced values too, since a full-size image makes each trial
# far slower.
_MAX_TRIALS, _MAX_TRACED_VALUES = 20, 100_000_000
_UNLIMITED_WINDOW = 2**20


@dataclass(frozen=True)
class TwinOutcome:
    """The result of comparing a tiny copy of the model (its twin) with transformers.

    ``excused`` are the config edits that take known differences out of the comparison.
    """

    run: TwinRun
    excused: Changes
    unread: tuple[str, ...] = ()
    divergence: Divergence | None = None
    epsilon: OtherEpsilon | None = None


@dataclass(frozen=True)
class DivergenceSearch:
    """Finds a difference from transformers that no finding explains, and the key behind it.

    ``flagged`` maps each config key that a finding already names to whether that is an error.
    """

    twins: Twins
    real: dict[str, Any]
    meaning: Meaning
    settings: Mapping[str, Any]
    flagged: Mapping[KeyPath, bool]

    def outcome(self, config: dict[str, Any]) -> TwinOutcome:
        """Compare a tiny copy with transformers, excluding differences already reported."""
        run = self.twins.run(config, resizing=True)
        run, excused = self._without_unread_keys(run)
        unread, explained = tuple(path[-1] for path in excused), False
        for path, is_error in self.flagged.items():
            best = run, Changes()
            if not run.agrees:
                for changes in self._edits_that_disable(run.config, path):
                    if (tried := self._rerun_with(run, changes)) and tried.error < best[0].error:
                        best = tried, changes
                        if tried.agrees:
                            break
            explained |= is_error and not best[1]
            run, excused = best[0], excused | best[1]
        if run.agrees or explained:
            return TwinOutcome(run, excused, unread, epsilon=self._find_differing_epsilon(run))
        # Retry with other random weights: rounding may send a token to another expert once, but
        # hardly twice.
        if (again := self.twins.run(run.config, seed=1)).agrees:
            return TwinOutcome(again, excused, unread)
        return TwinOutcome(run, excused, unread, self._locate_divergence(run))

    def _find_differing_epsilon(self, run: TwinRun) -> OtherEpsilon | None:
        is_named = any("eps" in path[-1] for path in self.flagged)
        if is_named or not run.agrees or not (differing := run.sides.faint_differences()):
            return None
        if (name := run.config.get("model_file")) and self.twins.job.trust_remote_code:
            own = self._rerun_with(run, {("model_file",): REMOVE})
            shared = own.sides.faint_differences() if own else {}
            for module in (module for module in differing if module not in shared):
                return OtherEpsilon(module, differing[module], name)
        return OtherEpsilon(*next(iter(differing.items())))

    def _rerun_with(self, run: TwinRun, changes: Changes) -> TwinRun | None:
        try:
            return self.twins.run(with_changes(run.config, changes))
        except CannotCheck:
            return None

    def _without_unread_keys(self, run: TwinRun) -> tuple[TwinRun, Changes]:
        """Remove the config keys that only the runtime reads, which transformers cannot check."""
        section, removed = text_section(run.config), Changes()
        # transformers converts older spellings such as `rope_theta`, so those are not in
        # `meaning.values` and do not count as unread.
        unread = self.meaning.values.keys() - self.meaning.used - self.meaning.defaults.keys()
        keys = [k for k in value_at(run.config, section) if k in self.settings and k in unread]
        for group in dict.fromkeys([tuple(keys), *((key,) for key in keys)]):
            changes = {(*section, key): REMOVE for key in group if (*section, key) not in removed}
            tried = self._rerun_with(run, changes) if changes and not run.agrees else None
            if tried and tried.has_reference_of(run) and tried.gets_further_than(run):
                run, removed = tried, removed | changes
        return run, removed

    def _edits_that_disable(self, config: dict[str, Any], path: KeyPath) -> Iterator[Changes]:
        section = text_section(config)
        stated = value_at(config, section)
        if path == ("rope_parameters",):
            yield from (
                {(*section, k): v for k, v in rope.items()}
                for rope in self._unscaled_rope_settings()
            )
        elif path[-1] == "layer_types" or WINDOWS.search(path[-1]):
            yield {
                (*section, key): _UNLIMITED_WINDOW
                for key in (*stated, path[-1])
                if WINDOWS.search(key)
            }
        else:
            value = value_at(config, path, self.meaning.values.get(path[-1]))
            yield from ({path: other} for other in self._alternative_values(path[-1], value))

    def _unscaled_rope_settings(self) -> Iterator[dict[str, Any]]:
        """Yield settings for unscaled rope, in both layouts, with and without a scaling block."""
        plain = {"rope_type": "default", "rope_theta": 10000.0}
        blocks = self.meaning.values.get("rope_parameters") or {}
        if by_layer_type(blocks):
            flat = {"rope_theta": 10000.0, "rope_local_base_freq": 10000.0, "rope_scaling": None}
            yield flat | {"rope_parameters": dict.fromkeys(blocks, plain)}
        for factor in dict.fromkeys((blocks.get("partial_rotary_factor", 1.0), 1.0)):
            flat = {"rope_theta": 10000.0, "partial_rotary_factor": factor}
            for scaling in (None, {"rope_type": "linear", "type": "linear", "factor": 1.0}):
                yield flat | {"rope_parameters": plain | flat, "rope_scaling": scaling}

    def _alternative_values(self, key: str, value: Any) -> list[Any]:
        """List values that switch off the feature behind a config key, or restore its default."""
        default = self.meaning.defaults.get(key, value)
        others: list[Any] = []
        if isinstance(value, bool):
            others = [not value]
        elif WINDOWS.search(key):
            others = [_UNLIMITED_WINDOW] if value == WINDOW else []
        elif key == "rope_scaling":
            others = [None]
        elif key == "rope_parameters" and isinstance(value, dict) and "rope_theta" in value:
            others = [{"rope_type": "default", "rope_theta": b} for b in (value["rope_theta"], 1e4)]
        elif key == "rope_theta":
            others = [10000.0]
        elif isinstance(value, str):
            others = [default, *(["silu", "gelu"] if "act" in key else [])]
        elif "eps" in key:
            others = [1e-5, 1e-6]
        elif re.search("cap|clip|limit", key):
            others = [None, default]
        elif isinstance(value, float) or re.search("multiplier|scal|group", key):
            others = [type(value)(1), default] if isinstance(value, int | float) else []
        return [v for n, v in enumerate(others) if v != value and v not in others[:n]]

    def _find_edit_that_agrees(self, run: TwinRun, module: str) -> tuple[KeyPath, Any] | None:
        in_tower = is_of_a_vision_tower(module) and isinstance(
            run.config.get("vision_config"), dict
        )
        section = ("vision_config",) if in_tower else text_section(run.config)
        used = (
            {} if in_tower else {k: self.meaning.values.get(k) for k in sorted(self.meaning.used)}
        )
        values = {k: v for k, v in used.items() if isinstance(v, bool)} | value_at(
            run.config, section
        )
        keys = [key for key in values if is_rope_key(key) or not is_inert(key)]
        read = self.meaning.used | self.settings.keys()
        keys = [key for key in keys if in_tower or key in read or is_rope_key(key)]
        keys.sort(key=lambda key: self.meaning.defaults.get(key) == values[key])
        keys.sort(key=lambda key: not WINDOWS.search(key))
        guesses = (
            ((*section, k), other) for k in keys for other in self._alternative_values(k, values[k])
        )
        traced = sum(array.size for array in run.sides.ours.arrays.values())
        for path, other in itertools.islice(
            guesses, min(_MAX_TRIALS, _MAX_TRACED_VALUES // traced)
        ):
            if (tried := self._rerun_with(run, {path: other})) and tried.agrees:
                return path, None if other == _UNLIMITED_WINDOW else other
        return None

    def _locate_divergence(self, run: TwinRun) -> Divergence:
        module, error = run.sides.culprit()
        position = int(np.argmax(run.errors > TOLERANCE))
        stated = value_at(self.real, text_section(self.real))
        windows = (v for k, v in (self.meaning.values | stated).items() if WINDOWS.search(k) and v)
        found = Divergence(
            module,
            error,
            run.error,
            position,
            cure=self._find_edit_that_agrees(run, module),
            window=next(windows, None) if WINDOW - 1 <= position <= WINDOW + 1 else None,
        )
        if not (name := run.config.get("model_file")) or not self.twins.job.trust_remote_code:
            return found
        own = self._rerun_with(run, {("model_file",): REMOVE})
        same = own and np.allclose(own.errors, run.errors, atol=TOLERANCE)
        built_in: Any = "agrees" if own and own.agrees else "same" if same else "other"
        return replace(found, model_file=name, built_in=built_in)
