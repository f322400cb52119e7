"""The edits that a finding may propose as a repair. ``str()`` describes each to the user."""

from dataclasses import dataclass
from typing import Any

from validate_model.schema.phrasing import quote_names, settings_text
from validate_model.schema.problems import REMOVE, KeyPath, dotted
from validate_model.schema.recipes import Recipe
from validate_model.schema.snapshot import CONFIG, INDEX


@dataclass(frozen=True)
class SetKeys:
    """Set or remove keys in a JSON file."""

    changes: dict[KeyPath, Any]
    file: str = CONFIG

    def __str__(self) -> str:
        if all(value is REMOVE for value in self.changes.values()):
            return f"remove {quote_names(map(dotted, self.changes))} from `{self.file}`"
        return f"write {settings_text(self.changes)} in `{self.file}`"


@dataclass(frozen=True)
class StripByteOrderMark:
    """Remove the byte order mark at the start of a file."""

    file: str

    def __str__(self) -> str:
        return f"strip the byte order mark from `{self.file}`"


@dataclass(frozen=True)
class RebuildIndex:
    """Write the safetensors index anew, from the shards' headers."""

    shards: tuple[str, ...]
    file: str = INDEX

    def __str__(self) -> str:
        return f"rebuild `{self.file}`"


@dataclass(frozen=True)
class AddFile:
    """Create a small file."""

    file: str
    text: str

    def __str__(self) -> str:
        return f"write `{self.file}`"


@dataclass(frozen=True)
class RemakeTensors:
    """An edit that makes new tensors from stored ones.

    ``verb`` is what happens to them, such as "rename".
    """

    recipes: dict[str, Recipe]
    verb: str

    def __str__(self) -> str:
        new, (sources, *_, dtype) = next(iter(self.recipes.items()))
        outcome = f" to `{new}`" if new != sources[0] else f" to {dtype}" if dtype else ""
        more = f", and {len(self.recipes) - 1:,} more alike" if len(self.recipes) > 1 else ""
        return f"{self.verb} `{sources[0]}`{outcome}{more}"


@dataclass(frozen=True)
class DropTensors:
    """Remove tensors that nothing uses."""

    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"drop the unused {quote_names(self.names, 8)}"


@dataclass(frozen=True)
class LeaveOutShards:
    """Leave the weight files of an earlier save out of the copy."""

    files: tuple[str, ...]

    def __str__(self) -> str:
        return f"leave out {quote_names(self.files, 8)}, of an earlier save"


@dataclass(frozen=True)
class NameShards:
    """Give weight files the names that the runtimes look for."""

    files: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        count = len(self.files)
        series = [f"model-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)]
        return series if count > 1 else ["model.safetensors"]

    def __str__(self) -> str:
        return f"name {quote_names(self.files, 2)} as {quote_names(self.names, 2)}"


@dataclass(frozen=True)
class ConvertPeft:
    """Turn a PEFT adapter into an mlx-lm adapter, or else merge it into its base."""


SmallEdit = SetKeys | StripByteOrderMark | RebuildIndex | AddFile
# Edits to the weights are made only in a copy of the repo, never in place.
WeightEdit = RemakeTensors | DropTensors | LeaveOutShards | NameShards
Edit = SmallEdit | WeightEdit | ConvertPeft
