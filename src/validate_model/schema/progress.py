"""Progress messages shown during a check, and plain-language names for its stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from validate_model.schema.errors import Cancelled
from validate_model.schema.options import Progress
from validate_model.schema.secrets import redact

# A progress message with this prefix stays on the screen instead of being overwritten.
NOTE = "note: "
# Each stage's plain-language name, in the order in which a report lists the stages.
STAGE_WORDS = {
    "config": "config",
    "files": "files",
    "staging": "loading",
    "mapping": "tensor names and shapes",
    "trace": "the shapes of a forward pass",
    "meaning": "misread settings",
    "memory": "memory",
    "kernels": "Metal's kernels",
    "speed": "speed",
    "tokenizer": "tokenizer",
    "encoding": "pooling and padding",
    "scan": "stored values",
    "forward": "a run on the weights",
    "voice": "the first audio",
    "loss": "the loss on your text",
    "generation": "sampling",
    "vision": "an image",
    "reference": "the maths against transformers",
    "prediction": "the runtime's known limits",
    "data": "the training data",
    "output": "what it would write",
    "command": "the command",
    "serving": "serving",
    "adapter": "adapter",
    "divergence": "output against the source's",
    "against": "likeness to the source",
    "oldest": "older releases",
    "publishing": "the upload",
    "explain": "the error that you gave",
    "options": "an option",
}


def stage_in_words(name: str) -> str:
    """Describe a stage for a reader who does not know its name."""
    return STAGE_WORDS.get(name, name)


def ignore_progress(message: str) -> None:
    """A progress callback that discards the message."""


@contextmanager
def cancellable(progress: Progress | None) -> Iterator[Progress]:
    """Wrap a caller's ``progress`` callback, so that its exceptions cancel the check.

    The exception is wrapped in ``Cancelled`` until it leaves the block, so that it is not mistaken
    for a failure of the check. It is then raised again unchanged.
    """

    def report(message: str) -> None:
        try:
            (progress or ignore_progress)(message)
        except BaseException as error:
            raise Cancelled(error) from None

    try:
        yield report
    except Cancelled as cancelled:
        raise cancelled.error from cancelled.error.__cause__


@dataclass(frozen=True)
class _ProgressWithModelName:
    tell: Progress
    model: str

    def __call__(self, message: str) -> None:
        prefix = NOTE if message.startswith(NOTE) else ""
        self.tell(redact(f"{prefix}{self.model}: {message.removeprefix(NOTE)}"))


def with_model_name(progress: Progress, model: str) -> Progress:
    """Wrap a progress callback, so that each message starts with the name of ``model``."""
    return _ProgressWithModelName(
        progress.tell if isinstance(progress, _ProgressWithModelName) else progress, model
    )
