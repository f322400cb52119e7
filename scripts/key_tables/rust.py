"""mistral.rs: its loader tables, and the keys that each serde struct decodes."""

import re
from pathlib import Path

import tree_sitter_rust
from tree_sitter import Language, Parser

from scripts.key_tables.syntax import text, with_default

_SIMPLE = {"bool": "bool", "String": "string", "f32": "float", "f64": "float"}
_SIMPLE |= dict.fromkeys(("usize", "u8", "u32", "u64"), "uint") | dict.fromkeys(
    ("isize", "i32", "i64"), "int"
)


class Reader:
    def __init__(self, checkout: Path, overrides: dict) -> None:
        self.root, self.overrides, self.unknown = checkout / "mistralrs-core/src", overrides, set()
        self.items: dict[str, tuple] = {}
        self.sources: dict[str, str] = {}
        parser = Parser(Language(tree_sitter_rust.language()))
        for path in sorted(self.root.rglob("*.rs")):
            module = "::".join(path.relative_to(self.root).with_suffix("").parts).removesuffix(
                "::mod"
            )
            self.sources[module] = path.read_text()
            for node, attributes in _attributed(parser.parse(path.read_bytes()).root_node):
                if node.type in ("struct_item", "enum_item"):
                    self.items[f"{module}::{text(node.child_by_field_name('name'))}"] = (
                        node,
                        attributes,
                    )

    def architectures(self) -> dict[str, list[str]]:
        """The multimodal table is tried first."""
        found: dict[str, list[str]] = {}
        for kind in ("multimodal", "normal"):
            module = f"pipeline::loaders::{kind}_loaders"
            source = self.sources[module]
            table = re.search(r"fn from_causal_lm_name.*?\n    }", source, re.S).group()
            for names, variant in re.findall(
                r'((?:"\w+"\s*\|?\s*)+)=>\s*\{?\s*Ok\(Self::(\w+)\)', table
            ):
                loader = re.search(rf"Type::{variant}\b[^=]*=>[^;]*?Box::new\((\w+)\)", source)[1]
                load = re.search(
                    rf"impl \w+ModelLoader for {loader} .*?\n    }}", source, re.S
                ).group()
                parsed = re.search(r"let (?:mut )?\w+: ([\w:]+) =\s*serde_json::from_str", load)
                name = self.overrides["loaders"].get(loader) or (
                    parsed and self._find(parsed[1], module)
                )
                if not name:
                    self.unknown.add(f"config of {loader}")
                for architecture in re.findall(r"\w+", names) if name else ():
                    found.setdefault(architecture, [name])
        return dict(sorted(found.items()))

    def _find(self, path: str, module: str) -> str | None:
        """By the path as written, then by the module's imports, then by the nearest module."""
        path = re.sub(r"^(crate|super|self)::", "", path)
        *folders, name = path.split("::")
        if f"{module}::{path}" in self.items:
            return f"{module}::{path}"
        imported = re.search(rf"(\w+)::(?:\{{[^{{}}]*?)?\b(\w+) as {name}\b", self.sources[module])
        if imported:
            folders, name = [imported[1]], imported[2]
        elif not folders and (
            imported := re.search(rf"(\w+)::(?:\{{[^{{}}]*?)?\b{name}\b", self.sources[module])
        ):
            folders = [imported[1]]
        matches = [key for key in self.items if key.endswith(f"::{name}")]
        within = [key for key in matches if set(folders) <= set(key.split("::"))]
        siblings = [
            key for key in within or matches if key.startswith(module.rpartition("::")[0] + "::")
        ]
        chosen = next((keys for keys in (within, siblings, matches) if len(keys) == 1), [None])
        return chosen[0]

    def _type(self, source: str, module: str) -> str:
        source = re.sub(r"\s+", "", source)
        if source in _SIMPLE:
            return _SIMPLE[source]
        if match := re.fullmatch(r"(Option|Box|Vec)<(.+)>", source):
            inner = self._type(match[2], module)
            return f"[{inner}]" if match[1] == "Vec" else inner
        if re.fullmatch(r"[\[(].*|HashMap<.*|Either<.*", source):
            return "any"
        if source.startswith("candle") or (name := self._find(source, module)) is None:
            if source not in self.overrides["types"]:
                self.unknown.add(f"type {source} in {module}")
            return self.overrides["types"].get(source, "any")
        node, attributes = self.items[name]
        if "Deserialize" not in attributes or "untagged" in attributes or "from =" in attributes:
            return "any"
        return f"@{name}" if node.type == "struct_item" else _variants(node, attributes)

    def struct(self, name: str) -> dict:
        node, own = self.items[name]
        module, table = name.rpartition("::")[0], {"fields": {}}
        if "Deserialize" not in own or node.type != "struct_item":
            return table | {"complete": False}
        for field, attributes in _attributed(node.child_by_field_name("body")):
            if field.type != "field_declaration" or re.search(
                r"\bskip(_deserializing)?\b", attributes
            ):
                continue
            source = text(field.child_by_field_name("type"))
            kind = "any" if "deserialize_with" in attributes else self._type(source, module)
            if "flatten" in attributes:
                table.setdefault("includes", []).extend([kind] if kind.startswith("@") else [])
                continue
            entry: dict = {"type": kind}
            if not source.startswith("Option<") and kind != "any":
                entry["nullable"] = False
            if default := re.search(r'default\s*=\s*"([\w:]+)"', attributes):
                macro = rf"serde_default_fn!\(\s*[^,]+,\s*{default[1]},\s*([^)]+)\)"
                pattern = rf"{macro}|fn {default[1]}\(\)[^{{]*\{{([^}}]*)"
                value = re.search(pattern, self.sources[module])
                entry = with_default(entry, value and (value[1] or value[2]))
            elif re.search(r"serde\(.*\bdefault\b", attributes + own):
                entry = with_default(
                    entry, "false" if source == "bool" and "default" in attributes else None
                )
            elif not source.startswith("Option<"):
                entry["required"] = True
            if aliases := re.findall(r'alias\s*=\s*"([^"]+)"', attributes):
                entry["aliases"] = aliases
            renamed = re.search(r'rename\s*=\s*"([^"]+)"', attributes)
            table["fields"][
                renamed[1]
                if renamed
                else text(field.child_by_field_name("name")).removeprefix("r#")
            ] = entry
        return table


def _attributed(parent):
    attributes = ""
    for node in parent.named_children:
        if node.type == "attribute_item":
            attributes += text(node)
        elif "comment" not in node.type:
            yield node, attributes
            attributes = ""


def _variants(node, own: str) -> str:
    names = []
    for variant, attributes in _attributed(node.child_by_field_name("body")):
        name = text(variant.child_by_field_name("name"))
        if "other" in attributes or "tag =" in own:
            return "any"
        if "snake_case" in own:
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", name)
        name = name.lower() if "rename_all" in own else name
        renamed = re.findall(r'rename\s*=\s*"([^"]+)"', attributes)
        if variant.child_by_field_name("body") is None:
            names += [*(renamed or [name]), *re.findall(r'alias\s*=\s*"([^"]+)"', attributes)]
    return "|".join(f"'{name}'" for name in dict.fromkeys(names)) or "any"
