"""A repo's files as read at one commit, and the names of the files that runtimes open."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from validate_model.schema import limits
from validate_model.schema.header import Header
from validate_model.schema.json_text import read_object

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
INDEX = "model.safetensors.index.json"
README = "README.md"
GITIGNORE = ".gitignore"
MODULES = "modules.json"
SENTENCE_CONFIG = "sentence_bert_config.json"
PROMPTS_CONFIG = "config_sentence_transformers.json"
PREPROCESSOR = "preprocessor_config.json"
MLX_ADAPTER = "adapters.safetensors"
PEFT_ADAPTER = "adapter_model.safetensors"

OTHER_FORMATS = (".bin", ".gguf", ".pt", ".pth", ".npz", ".ckpt", ".h5", ".msgpack", ".onnx")
_OS_JUNK_FILE_NAME = re.compile(
    r"\.DS_Store|\._.*|__MACOSX|\.Spotlight-V100|\.Trashes|\.fseventsd|\.TemporaryItems|Icon\r"
    r"|\.localized|(?i:thumbs\.db|ehthumbs\.db|desktop\.ini|\$recycle\.bin)|\.directory|\.Trash-\d+"
    r"|lost\+found"
)
# Everything that a runtime opens, other than weights and code.
_SMALL_FILES = (
    CONFIG,
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    INDEX,
    MODULES,
    SENTENCE_CONFIG,
    PROMPTS_CONFIG,
    "[0-9]*_*/config.json",
    "normalizer.json",
    "mlx_manifest.json",
    "hf_quant_config.json",
    "*processor_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab*.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "tokenizer*.jsonl",
    CHAT_TEMPLATE,
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


@dataclass(frozen=True)
class Snapshot:
    """A repo's list of files, its small files' contents, and its weight files' headers.

    ``sizes`` lists every file; ``folder`` is set once the weights are on disk.
    """

    name: str
    sizes: dict[str, int | None]
    revision: str | None = None
    folder: Path | None = None
    caveat: str | None = None
    contents: dict[str, bytes] = field(default_factory=dict)
    headers: dict[str, Header] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)

    @property
    def names_code(self) -> bool:
        """Whether the repo holds Python files, or refers to some in another repo."""
        settings = (data for name, data in self.contents.items() if name != TOKENIZER)
        refers = any(b"auto_map" in data for data in settings) or MODULES in self.contents
        return refers or any(name.endswith(".py") for name in self.contents)

    def json(self, name: str) -> dict[str, Any]:
        """Return a small file's parsed JSON object; empty if the file is absent or broken."""
        return read_object(self.contents.get(name, b"")).value or {}


def is_small_file(name: str, *, with_code: bool) -> bool:
    """Whether a file is one that runtimes read besides the weights, and so is read whole."""
    patterns = (*_SMALL_FILES, "*.py") if with_code else _SMALL_FILES
    return any(matches(name, pattern) for pattern in patterns)


def is_litter(name: str) -> bool:
    """Whether a file or folder is operating system junk, such as ``.DS_Store``."""
    return bool(_OS_JUNK_FILE_NAME.fullmatch(name))


def is_card(name: str, size: int | None) -> bool:
    """Whether a file is the model card, and is small enough to read for its `pipeline_tag`."""
    return name == README and (size or 0) <= limits.CARD_BYTES


def gguf_files(names: Collection[str]) -> list[str]:
    """List a repo's GGUF files, if it has no safetensors weights beside them."""
    others = any(name.endswith(".safetensors") for name in names)
    return [] if others else sorted(name for name in names if name.lower().endswith(".gguf"))


def template_file(snapshot: Snapshot) -> str:
    """The name of the file in which the repo's chat template belongs."""
    return CHAT_TEMPLATE if CHAT_TEMPLATE in snapshot.sizes else TOKENIZER_CONFIG


def chat_template(snapshot: Snapshot) -> str | None:
    """Return the text of the repo's default chat template, if it has one."""
    if CHAT_TEMPLATE in snapshot.contents:
        return snapshot.contents[CHAT_TEMPLATE].decode(errors="replace")
    stated = snapshot.json(TOKENIZER_CONFIG).get("chat_template")
    if isinstance(stated, list):
        named = (entry for entry in stated if isinstance(entry, dict))
        stated = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return stated if isinstance(stated, str) else None


def holds_adapter(names: Collection[str]) -> bool:
    """Whether these files are an adapter, with no whole model beside it."""
    has_model = CONFIG in names and any(matches(name, "model*.safetensors") for name in names)
    return ADAPTER_CONFIG in names and not has_model


def is_loaded(name: str) -> bool:
    """Whether a runtime would open a file of this name."""
    return matches(name, "model*.safetensors") or is_small_file(name, with_code=False)


def matches(name: str, pattern: str) -> bool:
    """Match a name against a glob, in which ``*`` stops at a slash and skips hidden files."""
    if pattern.startswith("**/"):
        return matches(name.rpartition("/")[2], pattern[3:])
    same_depth = name.count("/") == pattern.count("/")
    return same_depth and not name.startswith(".") and fnmatchcase(name, pattern)


def matches_any(name: str, patterns: Collection[str]) -> bool:
    """Whether a name matches any of the globs."""
    return any(matches(name, pattern) for pattern in patterns)


def size_limit(name: str) -> int:
    """The maximum number of bytes to read from a config, tokenizer or other small file."""
    is_config = name in (CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG)
    return limits.CONFIG_BYTES if is_config else limits.SMALL_FILE_BYTES


def stays_inside(name: str) -> bool:
    """Whether a name from a listing or an index is a path within the repo."""
    parts = name.replace("\\", "/").split("/")
    return "\0" not in name and all(part not in ("", ".", "..") for part in parts)
