"""End a runtime's code early, from inside one of our patches."""

from types import TracebackType
from typing import Any, NoReturn


class _Stopped(BaseException):
    """A ``BaseException``, so that the runtime's ``except Exception`` does not catch it."""


class EarlyStop:
    """A context manager whose block exits as soon as the instance is called, at any call depth.

    Blocks may be nested, since each catches only its own instance's exception.
    """

    was_called = False
    value: Any = None

    def __call__(self, value: Any = None) -> NoReturn:
        """End the block, and keep ``value`` for the code after it."""
        self.was_called, self.value = True, value
        raise _Stopped(self)

    def __enter__(self) -> "EarlyStop":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        return isinstance(error, _Stopped) and error.args[0] is self
