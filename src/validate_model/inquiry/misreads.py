"""Compare what the config means with what the runtime built from it."""

from dataclasses import replace
from typing import Any

from validate_model.inquiry.case import Case, Run
from validate_model.inquiry.certainty import Changes, keeps_meaning, parsed, stated_values
from validate_model.inquiry.spellings import is_rope_key, is_synonym, lookup, text_section
from validate_model.rules import catalog, keys, rope
from validate_model.rules.phrasing import settings_text
from validate_model.rules.rule import Rule
from validate_model.schema.config import ModelConfig
from validate_model.schema.evidence import Attempt, Meaning
from validate_model.schema.problems import changed, dotted, value_at


def find_misreads(case: Case, run: Run, built: Attempt) -> None:
    """Each cure is applied before the next check, so that one cause gives one finding."""
    meaning: Meaning | None = case.ask("meaning.read", run.job.config)
    if meaning:
        built = _unwanted_rope(case, run, _defaults(case, run, built, meaning), meaning)
    built = _rope(case, run, built, meaning)
    if meaning:
        _ignored_keys(case, run, built, meaning)


def _rebuilt(case: Case, run: Run, changes: Changes) -> Attempt:
    return case.attempt(replace(run.job, config=changed(run.job.config, changes)))


def _differs(one: Attempt, other: Attempt) -> bool:
    return (one.behaviour, one.parameters) != (other.behaviour, other.parameters)


def _adopt(case: Case, run: Run, changes: Changes, rule: Rule, *, certain: bool) -> None:
    run.job = replace(run.job, config=changed(run.job.config, changes))
    if certain:
        case.repairs.append((rule.name, changes))


def _meant(built: Attempt, values: dict[str, Any]) -> dict[str, Any]:
    """The values meant for the runtime's fields, where it holds others."""
    found = {}
    for key, used in built.settings.items():
        try:
            if (value := lookup(key, values)) is not None and value != used:
                found[key] = value
        except KeyError:
            continue
    return found


def _defaults(case: Case, run: Run, built: Attempt, meaning: Meaning) -> Attempt:
    section = text_section(run.job.config)
    absent = {
        key: value
        for key, value in _meant(built, meaning.values).items()
        if not is_rope_key(key) and not keys.is_inert(key) and not isinstance(value, dict)
        if value_at(run.job.config, (*section, key)) is None
        # transformers passes over the author's value at the top level, and the runtime uses it.
        if run.job.config.get(key) is None or run.job.config[key] != built.settings[key]
        # The runtime derives these as transformers does, or the shapes would not have fitted.
        if not (built.settings[key] is None and key in ("head_dim", "num_key_value_heads"))
    }
    for key, value in absent.items():
        for place in dict.fromkeys((section, ())):
            changes: Changes = {(*place, key): value}
            after = _rebuilt(case, run, changes)
            # transformers itself keeps a stored head, even where its default is to tie.
            if after.clean and _differs(built, after) and after.has_head >= built.has_head:
                gains_head = after.has_head and not built.has_head
                # Without the weights, a head that is missing cannot be told from one discarded.
                certain = not (gains_head and run.job.tensors is None)
                certain = certain and keeps_meaning(case, meaning, run.job.config, changes)
                dropped = [n for n in run.job.tensors or () if gains_head and "lm_head" in n]
                finding = keys.default_finding(
                    dotted((*place, key)),
                    value,
                    built.settings[key],
                    run.name,
                    dropped=dropped,
                    certain=certain,
                )
                case.add([finding])
                _adopt(case, run, changes, catalog.DEFAULT_DIFFERS, certain=certain)
                built = after
                break
    return built


def _rope(case: Case, run: Run, built: Attempt, meaning: Meaning | None) -> Attempt:
    stated = parsed(run.job.config).text
    if meaning and "rope_parameters" not in meaning.used:
        return built
    # Where transformers lacks the architecture, the file's own words are all there is to go by.
    meant = parsed(meaning.values) if meaning else stated
    partial = meaning is not None and "partial_rotary_factor" in meaning.used

    def compare(attempt: Attempt, meant: ModelConfig = meant) -> rope.RopeDifference | None:
        uses = attempt.behaviour.ropes if attempt.behaviour else ()
        if not uses and attempt.behaviour:
            return rope.base_difference(meant, attempt.settings, attempt.behaviour.constants)
        return rope.difference(meant, uses, partial=partial)

    if (differs := compare(built)) is None:
        return built
    # Where transformers passes over the author's base for its default, the author's counts.
    bases = stated_values(run.job.config, "rope_theta")
    if meaning and meant.rope_theta is not None and meant.rope_theta not in bases:
        for base in bases:
            authored = changed(meaning.values, {("rope_parameters", "rope_theta"): base})
            if compare(built, parsed(authored)) is None:
                return built
    path = stated._path_of("rope_parameters", differs.key)
    if isinstance(stated.rope_parameters, dict) or value_at(run.job.config, path) is None:
        path = stated._path_of("rope_parameters") if stated.rope_parameters else (differs.key,)
    elif differs.key == "rope_type":
        path = path[:-1]
    values = meaning.values if meaning else meant.model_dump(exclude_none=True)
    fix = None
    for changes in _rope_cures(run.job.config, built, values):
        after = _rebuilt(case, run, changes)
        if after.clean and (left := compare(after)) != differs:
            certain = keeps_meaning(case, meaning, run.job.config, changes)
            fix = f"Write {settings_text(changes, 300)}" + (
                "; `--fix` does so." if certain else "."
            )
            fix += " A difference remains that no edit mends." if left and not left.limited else ""
            _adopt(case, run, changes, catalog.ROPE_MISREAD, certain=certain)
            built = after
            break
    certain = meaning is not None or fix is not None
    case.add([rope.rope_finding(differs, dotted(path), run.name, fix, certain=certain)])
    return built


def _rope_cures(config: dict[str, Any], built: Attempt, values: dict[str, Any]) -> list[Changes]:
    """Each rope setting written where the runtime reads it; then the same less the scaling."""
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
    """A block keeps the keys that the cure is not about."""
    if not (isinstance(stated, dict) and isinstance(meant, dict)):
        return meant
    return stated | {key: _merged(stated.get(key), value) for key, value in meant.items()}


def _unwanted_rope(case: Case, run: Run, built: Attempt, meaning: Meaning) -> Attempt:
    """Hybrid models may have no positions at all, which transformers 5 writes as null."""
    key = "position_embedding_type"
    if key not in meaning.used or meaning.values.get(key, "rope") is not None:
        return built
    changes: Changes = {(*text_section(run.job.config), key): "nope"}
    after = _rebuilt(case, run, changes)
    if not (after.clean and _differs(built, after)):
        return built
    certain = keeps_meaning(case, meaning, run.job.config, changes)
    case.add([keys.default_finding(key, "nope", "rope", run.name, dropped=[], certain=certain)])
    _adopt(case, run, changes, catalog.DEFAULT_DIFFERS, certain=certain)
    return after


def _ignored_keys(case: Case, run: Run, built: Attempt, meaning: Meaning) -> None:
    if built.behaviour is None:
        return
    section = text_section(run.job.config)
    doubts = keys.doubts(meaning, built.behaviour)
    for doubt in doubts:
        if value_at(run.job.config, (*section, doubt.key), doubt.meant) != doubt.meant:
            continue  # transformers counts this one in its own way
        if isinstance(doubt.meant, bool) and doubt.key in built.settings_read:
            continue  # a flag for a part that this config switches off
        # The runtime may know the setting by another name, or from the other level.
        fields = [k for k in built.settings if k == doubt.key or is_synonym(k, doubt.key)]
        changes = {(*place, key): doubt.other for key in fields for place in (section, ())}
        if changes and _differs(built, _rebuilt(case, run, changes)):
            continue
        stated = value_at(run.job.config, section)
        spelt = next(
            (
                k
                for k in (doubt.key, *stated)
                if k in stated and (k == doubt.key or is_synonym(k, doubt.key))
            ),
            doubt.key,
        )
        case.add([keys.ignored_finding(doubt, dotted((*section, spelt)), run.name)])
    if layers := keys.window_layers_differ(meaning, built.behaviour):
        case.add([keys.ignored_finding(layers, dotted((*section, layers.key)), run.name)])
