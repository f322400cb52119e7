"""The uses (server features such as tools or batching), and the function that tests each."""

from validate_model.pipeline.uses import of_the_cache, of_the_chat, splitting
from validate_model.pipeline.uses.declaring import DECLARED_USES

__all__ = ["DECLARED_USES", "of_the_cache", "of_the_chat", "splitting"]
