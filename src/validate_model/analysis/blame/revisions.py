"""A finding as experiments have revised it."""

from typing import NamedTuple

from validate_model.schema.results import Finding


class Revision(NamedTuple):
    """A finding as its rule gave it, and as it is reported."""

    judged: Finding
    revised: Finding
