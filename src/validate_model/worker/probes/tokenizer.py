"""Load the tokenizer as the runtime does, and try it on text and on a chat."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from ..backends import LoadedTokenizer, backend_for
from ..compat.shortcuts import (
    listing_each_vocabulary_once,
    parsing_each_tokenizer_once,
    without_collecting,
)
from ..protocol import Job, Obstacle, calls, one_line
from ..protocol.tokenizers import ChatFacts, RoundTrip, TokenizerFacts
from .failures import describe

SENTENCE = "The sun rises in the east and sets in the west, and the days are longer in summer."
PASSAGE = (
    f"{SENTENCE} When winter comes, the farmers bring their animals down from the hills, repair "
    "their tools, and wait for the snow to melt. In spring they plant wheat and potatoes, and by "
    "the end of August the fields are ready for the harvest."
)
_SAMPLES = {
    "spaces": "Hello world, this is a test",
    "newlines": "first line\nsecond line\n\nthird line",
    "accents": "café naïve Straße",
    "emoji": "Good 👍 night 🌙",
    "CJK": "你好世界 こんにちは",
}
_QUESTION, _ANSWER, _FOLLOW_UP = "What colour is grass", "It is green", "And the sky"
_MARKER = re.compile(r"<\|[^<>|\n]{2,40}(?:\|>?|>)|<[^<>\s]{2,40}>")

# The last tokenizer loaded, so that its chat template can be tried under a deadline of its own.
_loaded: dict[str, LoadedTokenizer] = {}


@calls.tokenizer.handler
def examine(job: Job) -> TokenizerFacts:
    backend = backend_for(job)
    _loaded.clear()
    try:
        with without_collecting(), listing_each_vocabulary_once(), parsing_each_tokenizer_once():
            text = backend.load_text()
            facts = _facts(text)
    except ImportError as error:
        if (error.name or "").startswith(
            f"{job.backend}."
        ):  # the repo names a module that does not exist
            return TokenizerFacts(describe(error, "tokenizer"))
        # transformers' lazy modules hide the package's name behind that of the class.
        reason = one_line(error) + (f" ({one_line(error.__cause__)})" if error.__cause__ else "")
        raise Obstacle(
            f"the tokenizer needs a package that is not installed: {reason}", "extra-missing"
        ) from None
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # a panic in the tokenizers library is no Exception
        return TokenizerFacts(describe(error, "tokenizer"))
    _loaded[job.folder] = text
    return (
        _add_tokenizer_json_facts(facts, backend.folder / "tokenizer.json")
        if facts.round_trips
        else facts
    )


def loaded_text(job: Job) -> LoadedTokenizer:
    """Return the job's tokenizer, reusing the most recently loaded one if it is this job's."""
    if job.folder not in _loaded:
        text = backend_for(job).load_text()
        _loaded.clear()
        _loaded[job.folder] = text
    return _loaded[job.folder]


@calls.encode.handler
def encode(job: Job, text: str) -> list[int]:
    return list(loaded_text(job).tokenizer.encode(text))


def _facts(text: LoadedTokenizer) -> TokenizerFacts:
    tokenizer = text.tokenizer
    added = {i: (t.content, t.special) for i, t in tokenizer.added_tokens_decoder.items()}
    highest = max(len(tokenizer), tokenizer.vocab_size) - 1
    while highest in added:
        highest -= 1
    return TokenizerFacts(
        class_name=type(tokenizer).__name__,
        size=len(tokenizer),
        highest_ordinary_id=highest,
        added=added,
        special_ids={
            name: getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")
        },
        stop_ids=frozenset(
            int(i) for i in text.stop_ids if isinstance(i, int | float) and i % 1 == 0
        ),
        round_trips=tuple(_round_trips(text)),
        half_character_error=_half_character_error(text),
        sentence_ids=tuple(tokenizer.encode(SENTENCE)),
        passage_ids=tuple(tokenizer.encode(PASSAGE)),
        has_template=text.render is not None,
        pads_left=getattr(tokenizer, "padding_side", None) == "left",
        keeps_case=tokenizer.encode(SENTENCE) != tokenizer.encode(SENTENCE.lower()),
    )


def _round_trips(text: LoadedTokenizer) -> Iterator[RoundTrip]:
    """Encode and decode each sample text, if the runtime has a streaming detokenizer."""
    if text.new_detokenizer:
        for sample in _SAMPLES.items():
            yield _round_trip(text.tokenizer, text.new_detokenizer(), *sample)


def _round_trip(tokenizer: Any, stream: Any, topic: str, text: str) -> RoundTrip:
    ids = tokenizer.encode(text, add_special_tokens=False)
    try:
        streamed = _streamed(stream, ids)
    except (KeyError, IndexError, TypeError) as error:
        streamed = f"({type(error).__name__}: {error})"
    return RoundTrip(topic, text, tokenizer.decode(ids), streamed, tokenizer.unk_token_id in ids)


def _streamed(stream: Any, ids: list[int]) -> str:
    """Join the streamed segments as a client does, which may differ from the detokenizer's text."""
    stream.reset()
    pieces = []
    for token in ids:
        stream.add_token(token)
        pieces.append(stream.last_segment)
    stream.finalize()
    return "".join([*pieces, stream.last_segment])


def _half_character_error(text: LoadedTokenizer) -> str | None:
    """Stream an incomplete UTF-8 character and then a word; name any ``UnicodeError`` raised."""
    encode = functools.partial(text.tokenizer.encode, add_special_tokens=False)
    try:
        if text.new_detokenizer:
            _streamed(
                text.new_detokenizer(),
                [*encode("\N{LINEAR B IDEOGRAM B100 MAN}")[:-1], *encode(" and so")],
            )
    except UnicodeError as error:
        return type(error).__name__
    except (KeyError, IndexError, TypeError):
        pass  # the round trips report these
    return None


def _add_tokenizer_json_facts(facts: TokenizerFacts, path: Path) -> TokenizerFacts:
    """Add how ``tokenizer.json`` behaves on its own, since the tokenizer class may override it."""
    bos, trip = facts.special_ids["bos"], facts.round_trips[0]
    intact = trip.decoded.strip() == trip.text
    if not path.exists() or (intact and (bos is None or facts.sentence_ids[:1] == (bos,))):
        return facts
    if intact and b"TemplateProcessing" not in path.read_bytes():
        return facts
    try:
        plain = Tokenizer.from_file(str(path))
        decoded = plain.decode(plain.encode(trip.text, add_special_tokens=False).ids)
        adds_bos = plain.encode(trip.text).ids[:1] == [bos]
    except Exception:  # the library raises nothing narrower
        return facts
    return replace(facts, file_round_trips=decoded.strip() == trip.text, file_adds_bos=adds_bos)


@calls.chat.handler
def chat(job: Job) -> ChatFacts:
    """Render a short chat, which transformers does in Jinja's sandbox."""
    loaded = _loaded[job.folder]
    tokenizer, template = loaded.tokenizer, loaded.render
    assert template is not None

    def render(*texts: str, prompt: bool) -> str:
        roles = ("user", "assistant", "user")
        turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return str(template(turns, add_generation_prompt=prompt))

    def encode(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    try:
        opening = render(_QUESTION, prompt=True)
    except Exception as error:
        return ChatFacts(describe(error, "tokenizer"))
    later: list[str | None] = []
    failure = None
    for turns in ((_QUESTION, _ANSWER), (_QUESTION, _ANSWER, _FOLLOW_UP)):
        try:
            later.append(render(*turns, prompt=len(turns) == 3))
        except Exception as error:
            # `raise_exception` raises the base class: a template may accept one turn only.
            failure = failure or (
                None if type(error) is TemplateError else describe(error, "tokenizer")
            )
            later.append(None)
    endings = [
        text.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0][:400]
        for text in later
        if text and _ANSWER in text and not loaded.has_runtimes_template
    ]
    ending = next((text for text in endings if text.strip()), "")
    added = {i: token.content for i, token in tokenizer.added_tokens_decoder.items()}
    # Generation must stop within the first run of markers: what follows may be the next turn's.
    first = encode("".join(ending.split()[:1]))
    markers = dict.fromkeys(_MARKER.findall(opening[:20_000] + "".join(endings)))
    return ChatFacts(
        later_failure=failure,
        has_byte_order_mark="\ufeff" in opening,
        keeps_user_text=_QUESTION in opening,
        keeps_later_turns=later[1] is None or (_ANSWER in later[1] and _FOLLOW_UP in later[1]),
        closes_turn=bool(endings and endings[0].strip()),
        text=opening[:20_000],
        ids=encode(opening[:20_000]),
        turn_end=(first if added.keys() & set(first) else encode(ending)) if endings else None,
        turn_end_text=ending,
        split_markers=tuple(m for m in markers if m not in added.values() and len(encode(m)) > 1),
    )
