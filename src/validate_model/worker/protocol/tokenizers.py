"""What a repo's tokenizer and chat template were seen to do."""

from dataclasses import dataclass, field
from typing import NamedTuple

from . import Failure


class Refusal(NamedTuple):
    """Why transformers rejects a config."""

    reason: str
    key: str | None = None


class RoundTrip(NamedTuple):
    """A text, and what comes back when it is encoded and then decoded or streamed."""

    topic: str
    text: str
    decoded: str
    streamed: str
    has_unknown: bool


@dataclass(frozen=True)
class ChatFacts:
    """What the chat template wrote for a short chat.

    ``turn_end`` holds the ids that close an assistant's turn, or else open the next.
    """

    failure: Failure | None = None
    later_failure: Failure | None = None
    keeps_user_text: bool = True
    keeps_later_turns: bool = True
    closes_turn: bool = True
    has_byte_order_mark: bool = False
    text: str = ""
    ids: tuple[int, ...] = ()
    turn_end: tuple[int, ...] | None = None
    turn_end_text: str = ""
    split_markers: tuple[str, ...] = ()


@dataclass(frozen=True)
class TokenizerFacts:
    """A tokenizer's properties, and its results on the sample texts.

    ``added`` maps an id to its text and whether it is special.
    """

    failure: Failure | None = None
    class_name: str = ""
    size: int = 0
    highest_ordinary_id: int = 0
    added: dict[int, tuple[str, bool]] = field(default_factory=dict)
    special_ids: dict[str, int | None] = field(default_factory=dict)
    stop_ids: frozenset[int] = frozenset()
    round_trips: tuple[RoundTrip, ...] = ()
    half_character_error: str | None = None
    file_round_trips: bool | None = None
    file_adds_bos: bool = False
    sentence_ids: tuple[int, ...] = ()
    passage_ids: tuple[int, ...] = ()
    has_template: bool = False
    pads_left: bool = False
    keeps_case: bool = False
