"""What a check says while it works, and the stages in words that need no manual."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from validate_model.schema.errors import Cancelled
from validate_model.schema.options import Progress
from validate_model.schema.secrets import redact

# A message that starts so stays on the screen.
NOTE = "note: "
# In the order in which a report lists them.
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
    """Take a progress message, and show it to no one."""


@contextmanager
def cancellable(progress: Progress | None) -> Iterator[Progress]:
    """Wrap a caller's ``progress``, so that what it raises ends the block and reaches the caller.

    On its way out it travels as ``Cancelled``, or it could be taken for a fault of the check.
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
class _Named:
    tell: Progress
    model: str

    def __call__(self, message: str) -> None:
        prefix = NOTE if message.startswith(NOTE) else ""
        self.tell(redact(f"{prefix}{self.model}: {message.removeprefix(NOTE)}"))


def with_model_name(progress: Progress, model: str) -> Progress:
    """Wrap a progress callback, so that each message starts with the name of ``model``."""
    return _Named(progress.tell if isinstance(progress, _Named) else progress, model)
