"""How the servers of mlx-lm's and mlx-vlm's releases differ, and what they keep to themselves."""

import inspect
import itertools
import json
import re
from typing import Any


def tool_spans(generation: Any, wrapper: Any, pieces: list[str]) -> list[str]:
    """Cut the text of each tool call out of streamed pieces, as this release's server does."""
    if hasattr(generation, "make_text_state_machine"):  # from 0.32
        machine = generation.make_text_state_machine(wrapper)
        state = machine.make_state(getattr(wrapper, "response_initial_state", None) or "normal")
        segments = []
        for piece in pieces:
            if hasattr(machine, "split"):
                state, found = machine.split(state, piece)
                segments += found
            else:
                state, text, name = machine.step(state, piece)
                segments.append((name, text))
        runs = itertools.groupby(segments, lambda segment: segment[0])
        return ["".join(text for _, text in run) for name, run in runs if name == "tool"]
    start, end = wrapper.tool_call_start, wrapper.tool_call_end
    # Before 0.31, a mark counts only where it streams as one piece.
    if not hasattr(generation, "SequenceStateMachine") and start not in pieces:
        return []
    spans = "".join(pieces).split(start)[1:]
    if end:
        return [span.partition(end)[0] for span in spans]
    # With no end mark, all that follows is one call.
    return ["".join(spans)] if spans else []


def forgets_calls(generation: Any, wrapper: Any) -> bool:
    """Whether the server loses a call that only the stop token ends, as that of 0.31 does."""
    has_newer_machine = hasattr(generation, "make_text_state_machine")
    is_affected = hasattr(generation, "SequenceStateMachine") and not has_newer_machine
    return is_affected and not wrapper.tool_call_end


def parsed_call(wrapper: Any, span: str, tools: list[Any]) -> Any:
    """Parse one tool call; until 0.30, the server read every call as JSON."""
    parser = getattr(wrapper, "tool_parser", None)
    return parser(span, tools) if parser else json.loads(span)


def unbatched(server: Any, cache: list[Any]) -> list[str]:
    """Name the kinds of cache that keep the server from batching, as from 0.30.7."""
    if '"merge"' not in inspect.getsource(server):
        return []
    return [type(entry).__name__ for entry in cache if not hasattr(entry, "merge")]


def next_tokens(generator: Any) -> list[Any]:
    """Take a batch one step, and return only its new tokens, on any release."""
    return list(getattr(generator, "next_generated", generator.next)())


def vlm_thinking_marks(processor: Any) -> list[str]:
    """Patterns for the tags by which mlx-vlm tells reasoning from the answer, for this model."""
    from mlx_vlm.server import responses_state

    usual = responses_state.ThinkingStreamState._DEFAULT_OPEN_CLOSE_MARKERS
    literals, patterns = [mark for pair in usual for mark in pair], list[str]()
    # Older releases read no such template.
    find_tokenizer = getattr(responses_state, "_response_template_tokenizer", None)
    if tokenizer := find_tokenizer and find_tokenizer(processor):
        fields = tokenizer.response_template.get("fields", {})
        for field in filter(None, map(fields.get, responses_state._REASONING_FIELDS)):
            for side in ("open", "close"):
                stated = field.get(side) or []
                literals += [stated] if isinstance(stated, str) else stated
                patterns += filter(None, [field.get(f"{side}_pattern")])
    return [*(re.escape(mark.strip()) for mark in literals if mark.strip()), *patterns]


def vlm_can_trim(cache: list[Any], kept: int) -> bool:
    """Whether mlx-vlm would trim a stored cache back to so many tokens."""
    from mlx_vlm.generate.dispatch import _prefix_cache_trim_amount

    return _prefix_cache_trim_amount(cache, kept) is not None


def vlm_tool_parser(processor: Any) -> Any:
    """The parser that mlx-vlm's server picks for a processor's tool calls, if it has one."""
    from mlx_vlm import tools

    kind = tools._infer_tool_parser_from_processor(processor)
    return kind and tools.load_tool_module(kind)
