"""How a model will be used, according to the options and to a ``--dry-run`` command's flags."""

from dataclasses import dataclass

from validate_model.schema.options import USES, WAYS_TO_SPLIT, Options
from validate_model.worker.protocol.cache_trials import UseName
from validate_model.worker.protocol.graphs import ImagePrompt


@dataclass(frozen=True)
class Workload:
    """The prompt, KV cache, draft model and uses that the memory and serving checks assume."""

    context_length: int | None = None
    reply_tokens: int = 0
    prefill_step_size: int | None = None
    kv_bits: int | None = None
    kv_group_size: int | None = None
    # The token position at which KV cache quantization starts; None for the runtime's default.
    quantized_kv_start: int | None = None
    max_kv_size: int | None = None
    draft_model: str | None = None
    ranks: int | None = None
    need: tuple[str, ...] = ()
    tries_every_use: bool = False
    # Uses that the command's flags leave disabled.
    switched_off: tuple[str, ...] = ()
    # From a server's flags: the concurrent requests, how many of them are prefilled together, the
    # number of cached prompts, and the maximum bytes of the prompt cache.
    requests: int = 1
    read_together: int = 1
    stored_prompts: int = 0
    most_cache_bytes: int | None = None
    images: ImagePrompt | None = None

    @classmethod
    def of(cls, options: Options) -> "Workload":
        """The workload that our own options describe."""
        return cls(
            context_length=options.context_length,
            prefill_step_size=options.prefill_step_size,
            kv_bits=options.kv_bits,
            kv_group_size=options.kv_group_size,
            draft_model=options.draft_model,
            ranks=options.ranks,
            need=options.need,
            tries_every_use=options.serving,
        )

    @property
    def needed_uses(self) -> frozenset[str]:
        """The uses that must work: those that are named, and those that other options imply."""
        implied = {"kv-quant": self.kv_bits or self.kv_group_size, "draft": self.draft_model}
        return frozenset((*self.need, *(name for name, given in implied.items() if given)))

    @property
    def machines(self) -> int | None:
        """The number of machines that the model is split among, if it is."""
        return self.ranks or (2 if self.needed_uses.intersection(WAYS_TO_SPLIT) else None)

    @property
    def tried_uses(self) -> list[UseName]:
        """The uses that are tried, in the order in which they are reported."""
        tried = set(self.needed_uses)
        if self.tries_every_use:
            tried.update(name for name in USES if name not in WAYS_TO_SPLIT)
        if self.ranks:
            tried.update(WAYS_TO_SPLIT)
        return [name for name in USES if name in tried]

    @property
    def cache_quantization(self) -> tuple[int, int]:
        """The group size and the bits with which a quantized cache is tried."""
        return self.kv_group_size or 64, self.kv_bits or 8
