"""Declare a remote call once, so that mypy checks both the caller and the worker's handler."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
# The kind of work, from which the parent chooses a call's timeout and memory limit.
Work = Literal["trial", "template", "twin", "weights", "download"]


@dataclass
class Procedure(Generic[P, R]):
    """A call's signature, and the ``module`` of the worker that has its handler."""

    signature: Callable[P, R]
    module: str
    work: Work
    # A job's tensors may number 100,000, so they are sent only where they are read.
    with_tensors: bool
    handle: Callable[P, R] | None = None

    def handler(self, function: Callable[P, R]) -> Callable[P, R]:
        """Register the worker's function that answers this call."""
        self.handle = function
        return function


def procedure(
    module: str, work: Work = "trial", *, with_tensors: bool = False
) -> Callable[[Callable[P, R]], Procedure[P, R]]:
    """Declare a call by a function that has only a signature and a docstring."""

    def declare(signature: Callable[P, R]) -> Procedure[P, R]:
        return Procedure(signature, module, work, with_tensors)

    return declare
