"""Parse a pasted error or log into its text, its traceback frames and its Python environment."""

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
# Patterns for very long words, each with the number of characters to keep at either end. The second
# allows more, since a path is one run of non-spaces with many words.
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
    # The text joined into one line, since it may be wrapped anywhere or quoted in a server's JSON.
    line: str
    frames: tuple[str, ...]

    @classmethod
    def of(cls, pasted: str) -> "PastedError":
        """Parse pasted text of any size and format."""
        text = _with_short_words(_COLOUR.sub("", pasted[-LONGEST_TEXT:]))
        line = " ".join(_BORDER.sub(" ", text).replace("\\n", " ").split())
        return cls(text, line, tuple(":".join(frame) for frame in _FRAME.findall(text)))

    @property
    def activity(self) -> tuple[Activity, str] | None:
        """What the runtime was doing when it failed, with the innermost frame that shows it."""
        found = [
            (activity, frame)
            for frame in reversed(self.frames)
            for activity in activities()
            if re.search(activity.frame, frame)
        ]
        return max(found, key=lambda pair: pair[0].decides, default=None)

    @property
    def known(self) -> KnownError | None:
        """The known model error that the text matches, unless the traceback contradicts it."""
        known, activity = first_known(self.line, known_errors()), self.activity
        if known and activity and activity[0].decides:
            possible = {*activity[0].rules, activity[0].use} - {None}
            return known if possible & {*known.rules, known.use} else None
        return known

    @property
    def last_error(self) -> str:
        """The line of the last exception in the text, or the whole text if it has no exception."""
        causes = [line for line in _EXCEPTION.findall(self.text) if "thread died" not in line]
        return next(reversed(causes), self.line)

    @property
    def issues(self) -> list[tuple[str, Issue]]:
        """Each known issue that raises this error, with the name of its runtime."""
        every = ((one.name, issue) for one in profiles().values() for issue in one.issues)
        return [pair for pair in every if is_found(pair[1].messages, self.line)]

    @property
    def of_a_command(self) -> KnownError | None:
        """The known error in a command's flags or data that the text matches."""
        return first_known(self.line, command_errors())

    @property
    def symptom(self) -> Symptom | None:
        """The known symptom that the text describes; None if the text is a traceback."""
        found = (symptom for symptom in symptoms() if is_found(symptom.words, self.line))
        return None if self.frames else next(found, None)

    @property
    def runtime(self) -> str | None:
        """The outermost runtime in the traceback."""
        names = (name.replace("_", "-") for name in _PACKAGE.findall(" ".join(self.frames)))
        return next((name for name in names if name in profiles()), None)

    @property
    def environment(self) -> str | None:
        """The folder of the environment in which the runtime is installed."""
        found = (folder for frame in self.frames for folder, _ in _INSTALLED.findall(frame))
        return next(filter(str.isprintable, found), None)

    @property
    def local_python(self) -> str | None:
        """The interpreter of the traceback's environment, if it exists on this machine."""
        python = Path(self.environment or "/absent", "bin", "python")
        return str(python) if python.is_file() else None

    def passes_through(self, pattern: str) -> bool:
        """Whether any frame matches a pattern."""
        return any(re.search(pattern, frame) for frame in self.frames)


def _with_short_words(text: str) -> str:
    """Cut the middle out of each very long word, such as a hex dump.

    A regex that starts with a word rescans the word from each character, taking quadratic time.
    """
    for run, kept in _LONG_RUNS:
        text = run.sub(lambda match: f"{match[0][:kept]} {match[0][-kept:]}", text)  # noqa: B023
    return text
