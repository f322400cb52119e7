"""What a caller asks of one validation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, get_args

from validate_model.worker.protocol import UseName

Depth = Literal["config", "headers", "weights"]
USES: tuple[UseName, ...] = get_args(UseName)
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Options:
    depth: Depth | None = None
    runtimes: tuple[str, ...] = ()
    strict: bool = False
    ignore: tuple[str, ...] = ()
    trust_remote_code: bool = False
    against: str | None = None
    adapter: str | None = None
    base: str | None = None
    max_memory: int | None = None
    context_length: int | None = None
    pre_publish: bool = False
    timeout: float | None = None
    python: str | None = None
    oldest: bool = False
    reference: bool = False
    serving: bool = False
    need: tuple[str, ...] = ()
    kv_bits: int | None = None
    kv_group_size: int | None = None
    draft_model: str | None = None
    # The content of the file that was named.
    text: str | None = None
    # The repo that a folder is about to become, by whose name it is judged.
    published_as: str | None = None
    # The name of the model that a repaired copy was made from.
    copied_from: str | None = None
    # Hub repos are read from the cache alone.
    offline: bool = False
    # Also run the further trials that show an edit to be the only one that fits.
    for_repair: bool = False

    @property
    def needed_uses(self) -> frozenset[str]:
        implied = {"kv-quant": self.kv_bits or self.kv_group_size, "draft": self.draft_model}
        return frozenset((*self.need, *(name for name, given in implied.items() if given)))

    @property
    def tried_uses(self) -> list[UseName]:
        return [name for name in USES if self.serving or name in self.needed_uses]

    @property
    def cache_quantization(self) -> tuple[int, int]:
        """The group size and the bits."""
        return self.kv_group_size or 64, self.kv_bits or 8

    def without_trials(self) -> "Options":
        """For a run that another rests on, which needs no reference and tries no use."""
        plain = replace(self, reference=False, serving=False, need=(), draft_model=None)
        return replace(plain, kv_bits=None, kv_group_size=None, text=None)

    def for_uses(self) -> "Options":
        """Those that say how the model is served, and no others."""
        names = ("serving", "need", "kv_bits", "kv_group_size", "draft_model")
        return Options(**{name: getattr(self, name) for name in names})
