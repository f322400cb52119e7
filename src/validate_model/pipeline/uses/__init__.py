"""The uses of a server, each declared beside the function that tries it."""

from validate_model.pipeline.uses import of_the_cache, of_the_chat, splitting
from validate_model.pipeline.uses.declaring import DECLARED_USES

__all__ = ["DECLARED_USES", "of_the_cache", "of_the_chat", "splitting"]
