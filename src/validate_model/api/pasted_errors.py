"""Read a pasted error or log: its text on one line, its frames, and the environment it names."""

import re
from dataclasses import dataclass
from pathlib import Path

from validate_model.runtimes.known_errors import (
    Activity,
    KnownError,
    Symptom,
    activities,
    command_errors,
    first_known,
    is_found,
    known_errors,
    symptoms,
)
from validate_model.runtimes.profile import Issue
from validate_model.runtimes.registry import profiles

LONGEST_TEXT = 2**20
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Each with the characters that are kept at either end. A path is one run, and many words.
_LONG_RUNS = ((re.compile(r"\w{100,}"), 40), (re.compile(r"\S{500,}"), 200))
# Rich draws a box around a traceback.
_BORDER = re.compile("[\u2500-\u257f]")
_INSTALLED = re.compile(r'(/[^"\n]{1,300}?)/lib/python[\d.]+/site-packages/(mlx_[a-z]+)/')
_FRAME = re.compile(r'File \\?"([^"\n]{1,300}?)\\?", line \d+, in (\w+|<module>)')
_EXCEPTION = re.compile(r"\b\w+(?:Error|Exception): .*")
_PACKAGE = re.compile(r"/(mlx_[a-z]+)/")


@dataclass(frozen=True)
class PastedError:
    """What a user pasted. Each of its ``frames`` is ``file:function``, the outermost first."""

    text: str
    # The same on one line, since it may be wrapped anywhere, or be quoted inside a server's JSON.
    line: str
    frames: tuple[str, ...]

    @classmethod
    def of(cls, pasted: str) -> "PastedError":
        """Read a text of any size and form."""
        text = _with_short_words(_COLOUR.sub("", pasted[-LONGEST_TEXT:]))
        line = " ".join(_BORDER.sub(" ", text).replace("\\n", " ").split())
        return cls(text, line, tuple(":".join(frame) for frame in _FRAME.findall(text)))

    @property
    def activity(self) -> tuple[Activity, str] | None:
        """What the runtime was doing, with the innermost frame that tells."""
        found = [
            (activity, frame)
            for frame in reversed(self.frames)
            for activity in activities()
            if re.search(activity.frame, frame)
        ]
        return max(found, key=lambda pair: pair[0].decides, default=None)

    @property
    def known(self) -> KnownError | None:
        """The known error of a model that it shows, unless its frames say otherwise."""
        known, activity = first_known(self.line, known_errors()), self.activity
        if known and activity and activity[0].decides:
            possible = {*activity[0].rules, activity[0].use} - {None}
            return known if possible & {*known.rules, known.use} else None
        return known

    @property
    def last_error(self) -> str:
        """The line of its last exception; all of it, if it names none."""
        return next(reversed(_EXCEPTION.findall(self.text)), self.line)

    @property
    def issues(self) -> list[tuple[str, Issue]]:
        """Each known issue that raises this error, with the name of its runtime."""
        every = ((one.name, issue) for one in profiles().values() for issue in one.issues)
        return [pair for pair in every if is_found(pair[1].messages, self.line)]

    @property
    def of_a_command(self) -> KnownError | None:
        """The known error of a command's flags or data that it shows."""
        return first_known(self.line, command_errors())

    @property
    def symptom(self) -> Symptom | None:
        """The symptom that it describes, if it is no traceback."""
        found = (symptom for symptom in symptoms() if is_found(symptom.words, self.line))
        return None if self.frames else next(found, None)

    @property
    def runtime(self) -> str | None:
        """The runtime whose code was entered first."""
        names = (name.replace("_", "-") for name in _PACKAGE.findall(" ".join(self.frames)))
        return next((name for name in names if name in profiles()), None)

    @property
    def environment(self) -> str | None:
        """The folder of the environment in which the runtime is installed."""
        found = (folder for frame in self.frames for folder, _ in _INSTALLED.findall(frame))
        return next(filter(str.isprintable, found), None)

    @property
    def local_python(self) -> str | None:
        """That environment's interpreter, if it is on this machine."""
        python = Path(self.environment or "/absent", "bin", "python")
        return str(python) if python.is_file() else None

    def passes_through(self, pattern: str) -> bool:
        """Whether any frame matches a pattern."""
        return any(re.search(pattern, frame) for frame in self.frames)


def _with_short_words(text: str) -> str:
    """Cut the middle out of each very long word, such as a dump of hex.

    A pattern that starts with a word is tried from each of its characters, to its end.
    """
    for run, kept in _LONG_RUNS:
        text = run.sub(lambda match: f"{match[0][:kept]} {match[0][-kept:]}", text)  # noqa: B023
    return text
