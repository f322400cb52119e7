"""Import every rule module. Rule names are public API: add new ones, but never rename one."""

import importlib

from validate_model.rules.rule import RULES

__all__ = ["RULES"]

# This order sets the order of the reference page, and of the findings about one fact.
_SUBJECTS = """json_files config config_keys files architecture shapes tensors quantization misreads
    maths stored_values numerics tokenizer special_tokens chat serving memory metal
    adapters conversion vision
    embeddings speech publishing commands training_data training"""
for _subject in _SUBJECTS.split():
    importlib.import_module(f"{__name__}.{_subject}")
