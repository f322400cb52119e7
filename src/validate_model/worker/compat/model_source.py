"""Inspect the source of a runtime's model code, and the frames of its tracebacks."""

import functools
import inspect
import linecache
import re
import traceback
from collections.abc import Iterable
from typing import Any

_RUNTIME_FILE = re.compile(
    r".*/(?P<own>(?:mlx_(?:lm|vlm|audio|embeddings)|\w+_mlx)/[\w/]+\.py)$"
    # A repo's own code, in the folder that it is staged in.
    r"|.*/validate-model-[^/]+/(?:\w+/)?(?P<repos>\w+\.py)$"
)
_MOST_VALUES = 4


@functools.cache
def settings_read(code: Any) -> frozenset[str]:
    """Find the config fields that a module's or a function's source text reads."""
    try:
        source = inspect.getsource(code)
    except (OSError, TypeError):
        return frozenset()
    return frozenset(re.findall(r"(?:args|config)\.(\w+)", source))


# The functions in which mlx-lm, mlx-vlm and mlx-audio import an architecture, and convert weights.
_IMPORTING_FUNCTIONS = ("_get_classes", "get_model_and_args", "get_model_class")
_CONVERTING_FUNCTION_NAME = re.compile(r"sanitize|quantiz|_transform_")


class Traceback:
    """Locates an exception in a runtime's code, from its traceback frames."""

    def __init__(self, error: BaseException) -> None:
        self._frames = list(traceback.walk_tb(error.__traceback__))
        functions = [frame.f_code.co_name for frame, _ in self._frames]
        self.while_importing = any(name in functions for name in _IMPORTING_FUNCTIONS)
        self.while_converting = any(map(_CONVERTING_FUNCTION_NAME.search, functions))
        self.in_config_class = any(
            "/configuration_" in frame.f_code.co_filename for frame, _ in self._frames
        )

    def module_path(self, model: Any) -> str | None:
        """The path of the innermost of a model's modules that was running."""
        paths = {} if model is None else {id(m): path for path, m in model.named_modules()}
        found = (paths.get(id(frame.f_locals.get("self"))) for frame, _ in reversed(self._frames))
        return next(filter(None, found), None)

    def model_lines(self) -> list[str]:
        """The source lines of model code in the traceback, innermost first."""
        lines: list[str] = []
        for frame, line in reversed(self._frames):
            text = linecache.getline(frame.f_code.co_filename, line)
            # Outer lines that loop over the layers are skipped, since they appear whatever the
            # fault is.
            if "/models/" in frame.f_code.co_filename and (not lines or " in range(" not in text):
                lines.append(text)
        return lines

    def names_read(self) -> tuple[str, ...]:
        """The attribute, key and argument names used by runtime functions in the traceback."""
        codes = (frame.f_code for frame, _ in reversed(self._frames))
        names = (
            name
            for code in codes
            if _RUNTIME_FILE.search(code.co_filename)
            for name in (*code.co_names, *code.co_consts, *code.co_varnames[: code.co_argcount])
        )
        return tuple(dict.fromkeys(n for n in names if isinstance(n, str) and n.isidentifier()))

    def place(self) -> str | None:
        """The ``file:line`` of the innermost traceback frame that is in a runtime."""
        return place_among((frame.f_code.co_filename, line) for frame, line in self._frames)

    def values(self) -> tuple[str, ...]:
        """Describe each variable on the innermost runtime line, by its shape or scalar value."""
        for frame, line in reversed(self._frames):
            if _RUNTIME_FILE.search(file := frame.f_code.co_filename):
                names = re.findall(r"[A-Za-z_][\w.]*", linecache.getline(file, line))
                shown = (_describe_variable(name, frame.f_locals) for name in dict.fromkeys(names))
                return tuple(filter(None, shown))[:_MOST_VALUES]
        return ()


def place_among(frames: Iterable[tuple[str, int]]) -> str | None:
    """Return the last frame that is in a runtime, as a package-relative ``file:line``."""
    found = [(_RUNTIME_FILE.search(file), line) for file, line in frames]
    return next(
        (f"{file['own'] or file['repos']}:{line}" for file, line in reversed(found) if file), None
    )


def _describe_variable(name: str, variables: dict[str, Any]) -> str | None:
    """Describe a variable or dotted name if it resolves to a scalar, a string or an array."""
    first, *attributes = name.split(".")
    if first not in variables:
        return None
    value, shown = variables[first], first
    for attribute in attributes:
        # Only stored attributes are read, since a property may run anything.
        own = (value if isinstance(value, dict) else {}) | getattr(value, "__dict__", {})
        if attribute not in own:
            break
        value, shown = own[attribute], f"{shown}.{attribute}"
    if type(value).__name__ == "array":
        return f"`{shown}` is {str(value.dtype).rpartition('.')[2]} of shape {tuple(value.shape)}"
    is_plain = value is None or isinstance(value, int | float | str)
    return f"`{shown}` is {repr(value)[:60]}" if is_plain else None
