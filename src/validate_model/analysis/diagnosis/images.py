"""Facts about passing an image through a model's processor and vision tower."""

from dataclasses import dataclass
from typing import Literal

from validate_model.worker.protocol import Failure, LazyLoad


@dataclass(frozen=True)
class DisabledTowers:
    """Vision or audio modules that the loader switches off, since it finds no weights for them."""

    modules: tuple[str, ...]


@dataclass(frozen=True)
class ImageTrace:
    """A lazy load with an image in the prompt.

    ``token_key`` is the config's key for the image token, if the prompt lacks that token.
    """

    attempt: LazyLoad
    token_key: str | None


@dataclass(frozen=True)
class OtherImagesFail:
    """One square image works, but a non-square image fails, or a prompt with both fails."""

    case: Literal["oblong", "pair"]
    failure: Failure
