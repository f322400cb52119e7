"""Which of a repo's files an upload must delete, and which uploads would destroy a model."""

from validate_model.runtimes.profile import Files
from validate_model.schema.errors import CannotCheck
from validate_model.schema.snapshot import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    TOKENIZER,
    TOKENIZER_CONFIG,
    holds_adapter,
    matches,
)

_ALWAYS_LOADED_FILES = (
    *("model*.safetensors", INDEX, GENERATION_CONFIG, "hf_quant_config.json"),
    *(TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *(CHAT_TEMPLATE, "chat_template.json", "additional_chat_templates/*.jinja"),
)
_LOADED_WITHOUT_TOKENIZER_JSON = (
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "tekken.json",
)
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


def replaced_files(older: set[str], names: list[str], readers: list[Files]) -> list[str]:
    """List the repo's ``older`` files to delete, since they would load with the uploaded ones."""
    if holds_adapter(names):
        if CONFIG in older and not holds_adapter(older):
            raise CannotCheck(
                "it holds a model, and this folder is an adapter; publish the adapter to a repo "
                "of its own, or fuse it first"
            )
        return []
    loaded = _ALWAYS_LOADED_FILES + (
        _LOADED_WITHOUT_TOKENIZER_JSON if TOKENIZER not in names else ()
    )
    if any(name in names for name in _PROCESSOR_FILES):
        loaded += _PROCESSOR_FILES
    left = sorted(older.difference(names))
    stale = [name for name in left if any(matches(name, pattern) for pattern in loaded)]
    # Weight files under other names may be another model's, so the upload refuses rather than
    # deleting them.
    for reader in (r for r in readers if r.index == "ignored" or INDEX not in names):
        opened = set(reader.opened([*names, *left])) - {*names, *stale}
        if opened:
            raise CannotCheck(
                f"its `{min(opened)}` would be loaded along with the new weights; delete that "
                "file there, or choose another repo"
            )
    return stale
