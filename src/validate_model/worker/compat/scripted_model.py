"""Force a twin (a tiny random-weight copy of a model) to generate a given text, with any sampler.

Each call still builds the twin's graph, so the usual exceptions are raised. The logits are then
replaced, and unless ``computes`` is set the KV cache's lazy state is zeroed, so nothing is
computed.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from ..protocol import Obstacle
from ..protocol.commands import Effects
from ..protocol.graphs import ImagePrompt, InputArray
from . import caches
from .hooks import intercepting

# An input with more tokens than this is a prompt chunk, never a draft model's proposal.
_MOST_DRAFTED = 16
# The logit of every other token: never sampled at any temperature, and within float16's range.
_UNLIKELY = -1000.0
_LARGE_VOCABULARY = 2**15
_MOST_READ_VALUES = 2**22
_MOST_COMPUTED_TOKENS = 64
# A program that generates this many tokens past the script's end has no stop token.
_MOST_STEPS_PAST_THE_END = 600


class Script(NamedTuple):
    """The ``ids`` to generate after a prompt that ends with ``prompt``. The last id repeats."""

    prompt: list[int]
    ids: list[int]


class Endless(BaseException):
    """Raised when the program keeps generating long after the end of its script."""


class ScriptedReplies:
    """Holds the scripts for the current request, and records the model's inputs."""

    def __init__(self) -> None:
        self.effects = Effects()
        self.ends_endless_runs = False
        self.has_model = False
        # A server swallows what its model raises, so a fault of the scripting is kept here.
        self.obstacle: Obstacle | None = None
        self._lock = threading.Lock()
        self.begin([Script([], [0])])

    def begin(self, scripts: list[Script], *, computes: bool = False) -> None:
        """Start a request. Of several ``scripts``, the one whose prompt fits best is followed."""
        self._scripts, self._computes = scripts, computes
        self.script = scripts[0]
        # The prompt tokens that the model received, and the furthest script position reached.
        self.read: list[int] = []
        self.reached = 0
        self.first_prompt_tokens = 0
        # For each sequence being generated, the script position of the token last returned for it.
        self._places: list[int] = []

    def attach(self, model: Any, width: int, *, is_draft: bool = False) -> None:
        """Patch a model to return scripted logits over a vocabulary of ``width`` tokens."""
        kind, self.has_model = type(model), True

        def call(called: Any, *inputs: Any, **options: Any) -> Any:
            output = kind.__call__(called, *inputs, **options)
            logits = getattr(output, "logits", output)
            if not isinstance(logits, mx.array) or logits.ndim != 3:
                return output
            given = [*inputs, *options.values()]
            with self._lock, self._keeping_own_errors():
                chosen = (
                    self._draft_tokens(logits)
                    if is_draft
                    else self._scripted_tokens(called, given, logits)
                )
                self._drop_work(given, is_draft=is_draft)
            scripted = _logits_for(chosen, logits, width)
            if logits is output:
                return scripted
            (output := copy.copy(output)).logits = scripted
            return output

        # A subclass leaves the real class free for an app's own patches. mlx-vlm's shortcut for
        # greedy decoding makes no logits, so it is switched off.
        members = {"__call__": call, "__module__": kind.__module__, "fused_greedy_decode": None}
        object.__setattr__(model, "__class__", type(kind.__name__, (kind,), members))

    def _draft_tokens(self, logits: mx.array) -> list[list[int]]:
        """Propose a token that no script has, so that the cache has to be rewound."""
        self.effects = replace(self.effects, draft_called=True)
        unused = next(token for token in range(32, 2**16) if token not in self.script.ids)
        return [[unused]] * logits.shape[0]

    def _scripted_tokens(self, model: Any, given: list[Any], logits: mx.array) -> list[list[int]]:
        rows = _token_rows(given)
        if not all(rows):
            raise RuntimeError("the model is given no tokens at all, so the run would never end")
        self.effects = replace(self.effects, adapter_applied=hasattr(model, "has_adapter"))
        chosen = [self._next_tokens(row) for row in rows]
        longest = max(map(len, chosen))
        return [(row + row[-1:] * longest)[:longest][-logits.shape[1] :] for row in chosen]

    def _next_tokens(self, row: list[int]) -> list[int]:
        """Return the scripted token after each token of ``row``; for a prompt, after its last."""
        place = next((p for p in reversed(self._places) if self._token_at(p) == row[0]), None)
        # The prompt's last token comes by itself, and may be the same as a script's first.
        if place == 0 and self._fit(self.read + row) > self._fit(self.read):
            place = None
        if place is None or len(row) > _MOST_DRAFTED:
            return [self._after_prompt(row)]
        self._places.remove(place)
        self.first_prompt_tokens = self.first_prompt_tokens or len(self.read)
        accepted = next((n for n, t in enumerate(row) if t != self._token_at(place + n)), len(row))
        self._places.append(place + accepted)
        self.reached = max(self.reached, place + accepted)
        if self.ends_endless_runs and place > len(self.script.ids) + _MOST_STEPS_PAST_THE_END:
            raise Endless
        return [self._token_at(place + 1 + n) for n in range(len(row))]

    @contextmanager
    def _keeping_own_errors(self) -> Iterator[None]:
        try:
            yield
        except Obstacle as obstacle:
            self.obstacle = obstacle
            raise
        except (LookupError, AttributeError, NameError, TypeError) as error:
            self.obstacle = Obstacle(f"a bug in validate-model, in a script: {error!r}", "our-bug")
            raise self.obstacle from error

    @contextmanager
    def without_normalizing(self) -> Iterator[None]:
        """Skip the log-sum-exp over a large vocabulary, which is 0 for scripted logits.

        On a CPU it takes most of each token's time.
        """

        def logsumexp(native: Any, logits: mx.array, *more: Any, **options: Any) -> Any:
            total = native(logits, *more, **options)
            is_scripted = not self._computes and logits.size >= _LARGE_VOCABULARY
            return mx.zeros_like(total) if is_scripted else total

        with intercepting(mx, "logsumexp", logsumexp):
            yield

    def _fit(self, tokens: list[int]) -> int:
        """The most tokens with which these end like some script's prompt."""
        return max(_common_suffix_length(script.prompt, tokens) for script in self._scripts)

    def _after_prompt(self, row: list[int]) -> int:
        """Record a prompt chunk, select the best-matching script, and return its first token."""
        self.read += row
        largest = max(self.effects.largest_step, len(row))
        self.effects = replace(self.effects, largest_step=largest)
        self.script = max(
            self._scripts, key=lambda one: _common_suffix_length(one.prompt, self.read)
        )
        self._places.append(0)
        return self.script.ids[0]

    def _token_at(self, place: int) -> int:
        return self.script.ids[min(place, len(self.script.ids) - 1)]

    def _drop_work(self, given: list[Any], *, is_draft: bool) -> None:
        """Record the KV cache's properties, and zero its lazy state unless it must be computed."""
        held = [one for value in given if isinstance(value, list) for one in value]
        held = [leaf for leaf in caches.leaves(held) if "Cache" in type(leaf).__name__]
        if not is_draft:
            self.effects = replace(
                self.effects,
                cache_quantized=self.effects.cache_quantized or any(map(_is_quantized, held)),
                cache_grows=any(hasattr(c, "keys") and not caches.window_of(c) for c in held),
            )
        if not self._computes or len(self.read) > _MOST_COMPUTED_TOKENS:
            caches.forget_values(held)


def _is_quantized(cache: Any) -> bool:
    return "Quant" in type(cache).__name__


def _token_rows(given: list[Any]) -> list[list[int]]:
    """Extract the token ids from a call's arguments. With only embeddings, each id is -1."""
    arrays = [value for value in given if isinstance(value, mx.array)]
    ids = next((a for a in arrays if a.ndim == 2 and mx.issubdtype(a.dtype, mx.integer)), None)
    if ids is not None:
        return list(ids.tolist())
    if (embedded := next((array for array in arrays if array.ndim == 3), None)) is None:
        raise Obstacle("this model is given neither tokens nor embeddings, and cannot be scripted")
    return [[-1] * embedded.shape[1]] * embedded.shape[0]


def _common_suffix_length(one: list[int], other: list[int]) -> int:
    pairs = enumerate(zip(reversed(one), reversed(other), strict=False))
    return next((count for count, (a, b) in pairs if a != b), min(len(one), len(other)))


def _logits_for(chosen: list[list[int]], like: mx.array, width: int) -> mx.array:
    """Build logits that force the chosen tokens. A row's single token is used at every position."""
    width = max(width, 1 + max(map(max, chosen)))
    is_chosen = mx.array(chosen)[..., None] == mx.arange(width)
    logits = mx.where(is_chosen, 0.0, _UNLIKELY).astype(like.dtype)
    return mx.broadcast_to(logits, (len(chosen), like.shape[1], width))


def note_image_prompts(model: Any, note: Callable[[ImagePrompt], None]) -> None:
    """Patch a vision model to call ``note`` with the input shapes of each prompt with images."""
    embed = model.get_input_embeddings

    def noting(input_ids: Any = None, pixel_values: Any = None, **options: Any) -> Any:
        given = {"0": input_ids, "1": pixel_values} | options
        if isinstance(pixel_values, mx.array):
            arrays = {k: _described(v) for k, v in given.items() if isinstance(v, mx.array)}
            note(ImagePrompt(arrays, {k: v for k, v in given.items() if _is_json(v)}))
        return embed(input_ids, pixel_values, **options)

    object.__setattr__(model, "get_input_embeddings", noting)


def _is_json(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return value is None or isinstance(value, int | float | str)


def _described(array: mx.array) -> InputArray:
    is_read = not mx.issubdtype(array.dtype, mx.floating) and array.size <= _MOST_READ_VALUES
    dtype = str(array.dtype).removeprefix("mlx.core.").replace("bool", "bool_")
    return InputArray(list(array.shape), dtype, array.tolist() if is_read else None)
