"""What happens when an image goes through a model's processor and tower."""

from dataclasses import dataclass
from typing import Literal

from validate_model.worker.protocol import Attempt, Failure


@dataclass(frozen=True)
class DisabledTowers:
    modules: tuple[str, ...]


@dataclass(frozen=True)
class ImageTrace:
    """A dry run with an image in the prompt.

    ``token_key`` is the config's key for the image token, if the prompt lacks that token.
    """

    attempt: Attempt
    token_key: str | None


@dataclass(frozen=True)
class OtherImagesFail:
    """A square image works, but an oblong one does not, or a pair of the two in one prompt."""

    case: Literal["oblong", "pair"]
    failure: Failure
