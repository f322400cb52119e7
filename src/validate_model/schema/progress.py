"""What a check says while it works, and the stages in words that need no manual."""

from dataclasses import dataclass

from validate_model.schema.options import Progress
from validate_model.schema.secrets import redacted

# A message that starts so stays on the screen.
NOTE = "note: "
_STAGES = {
    "mapping": "tensor names and shapes",
    "trace": "a dry run",
    "meaning": "misread settings",
    "encoding": "pooling and padding",
    "scan": "stored values",
    "forward": "a run on the weights",
    "voice": "the first audio",
    "loss": "the loss on your text",
    "generation": "sampling",
    "vision": "an image",
    "reference": "the maths against transformers",
    "prediction": "the runtime's known limits",
    "against": "likeness to the source",
    "divergence": "output against the source's",
    "oldest": "older releases",
    "publishing": "the upload",
    "staging": "loading",
    "options": "an option",
    "command": "the command",
    "data": "the training data",
    "output": "what it would write",
}


def stage_in_words(name: str) -> str:
    return _STAGES.get(name, name)


@dataclass(frozen=True)
class _Named:
    tell: Progress
    model: str

    def __call__(self, message: str) -> None:
        prefix = NOTE if message.startswith(NOTE) else ""
        self.tell(redacted(f"{prefix}{self.model}: {message.removeprefix(NOTE)}"))


def named(progress: Progress, model: str) -> Progress:
    """Wrap a progress callback, so that each message starts with the name of ``model``."""
    return _Named(progress.tell if isinstance(progress, _Named) else progress, model)
