"""What happens when an image goes through a model's processor and tower."""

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
    """A square image works, but an oblong one does not, or a pair of the two in one prompt."""

    case: Literal["oblong", "pair"]
    failure: Failure
