"""A finding before and after the experiments that look for its cause."""

from typing import NamedTuple

from validate_model.schema.results import Finding


class Revision(NamedTuple):
    """A finding as its rule produced it (``judged``), and as it is reported (``revised``)."""

    judged: Finding
    revised: Finding
