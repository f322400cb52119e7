"""mlx-swift-lm: its model registries, and the keys that each ``Codable`` struct decodes."""

import re
from pathlib import Path

import tree_sitter_swift
from tree_sitter import Language, Parser

from scripts.key_tables.syntax import children, descendants, text, with_default

_SIMPLE = {
    "Int": "int",
    "Float": "float",
    "Double": "float",
    "CGFloat": "float",
    "Bool": "bool",
    "String": "string",
}
_LITERAL = r"-?[\d_.]+(?:e-?\d+)?|true|false|\"[^\"]*\""
_CONTAINER = (
    r"(?:let|var) (\w+)(?::[^=]+)?\s*=\s*try\??\s+decoder\.container\("
    r"\s*keyedBy:\s*([\w.]+)\.self"
)
_DECODE = re.compile(
    r"(?P<before>try\?|\?\?)?\s*\(?(?:try\s+)?(?P<container>\w+)\s*\.decode(?P<optional>IfPresent)?\(\s*"
    rf"(?P<type>[^()]+?)\.self,\s*forKey:\s*[\w.]*\.(?P<case>\w+)\s*\)(?:\s*\?\?\s*(?P<default>{_LITERAL}))?"
)


class Reader:
    def __init__(self, checkout: Path, overrides: dict) -> None:
        self.libraries, self.overrides, self.unknown = checkout / "Libraries", overrides, set()
        self.types: dict[str, list] = {}
        self.aliases: dict[str, str] = {}
        parser = Parser(Language(tree_sitter_swift.language()))
        for library in ("MLXLLM", "MLXVLM", "MLXLMCommon"):
            for path in sorted((self.libraries / library).rglob("*.swift")):
                self.aliases |= re.findall(
                    r"^(?:public )?typealias (\w+) = (\w+)$", path.read_text(), re.M
                )
                self._collect(parser.parse(path.read_bytes()).root_node, library)

    def _collect(self, parent, scope: str) -> None:
        for node in children(parent, "class_declaration", "ERROR"):
            name = (
                scope
                if node.type == "ERROR"
                else f"{scope}.{text(node.child_by_field_name('name'))}"
            )
            self.types.setdefault(name, []).append(node)
            self._collect(node.child_by_field_name("body") or node, name)

    def architectures(self) -> dict[str, list[str]]:
        """The generic loader tries the VLM factory first."""
        found: dict[str, list[str]] = {}
        for library, file in (("MLXVLM", "VLMModelFactory"), ("MLXLLM", "LLMModelFactory")):
            source = (self.libraries / library / f"{file}.swift").read_text()
            for kind, config in re.findall(r'"([a-z][\w-]*)":\s*create\(\s*([\w.]+)\.self', source):
                found.setdefault(kind, []).append(self._find(config, library))
            for kind, function in re.findall(r'"([a-z][\w-]*)":\s*(create\w+),', source):
                if config := self.overrides["loaders"].get(function):
                    found.setdefault(kind, []).append(config)
                else:
                    self.unknown.add(f"loader {function}")
        return dict(sorted(found.items()))

    def processors(self) -> dict[str, str]:
        source = (self.libraries / "MLXVLM" / "VLMModelFactory.swift").read_text()
        entries = re.findall(r'"(\w+Processor)":\s*create\(\s*([\w.]+)\.self', source)
        return {name: self._find(config, "MLXVLM") for name, config in sorted(entries)}

    def _find(self, name: str, scope: str) -> str | None:
        name = self.overrides["aliases"].get(f"{scope}.{name}") or self.aliases.get(name, name)
        parts = scope.split(".")
        scopes = [".".join(parts[:n]) for n in range(len(parts), 0, -1)] + ["MLXLMCommon"]
        return next((f"{s}.{name}" for s in scopes if f"{s}.{name}" in self.types), None)

    def _members(self, name: str, kind: str) -> list:
        bodies = (node.child_by_field_name("body") for node in self.types.get(name, ()))
        return [member for body in bodies for member in children(body, kind)]

    def _cases(self, name: str) -> dict[str, str]:
        entries = (text(entry).removeprefix("case") for entry in self._members(name, "enum_entry"))
        pairs = (
            pair for entry in entries for pair in re.findall(r'(\w+)`?\s*(?:=\s*"([^"]*)")?', entry)
        )
        return {case: raw or case for case, raw in pairs}

    def _type(self, source: str, scope: str) -> str:
        source = source.strip().removesuffix("?")
        if source in self.overrides["types"] or source in _SIMPLE:
            return self.overrides["types"].get(source) or _SIMPLE[source]
        if match := re.fullmatch(r"\[\s*String\s*:(.+)\]", source):
            return f"{{{self._type(match[1], scope)}}}"
        if match := re.fullmatch(r"\[(.+)\]", source):
            return f"[{self._type(match[1], scope)}]"
        name = self._find(source, scope)
        if name and self._cases(name) and not self._decoder(name):
            return "|".join(f"'{raw}'" for raw in self._cases(name).values())
        if name and not self._cases(name):
            return f"@{name}"
        self.unknown.add(f"type {source} in {scope}")
        return "any"

    def _decoder(self, name: str):
        return next(
            (n for n in self._members(name, "init_declaration") if "from decoder" in text(n)[:60]),
            None,
        )

    def struct(self, name: str) -> dict:
        stored = {}
        for node in self._members(name, "property_declaration"):
            match = re.search(r"(let|var)\s+(\w+)\s*:\s*([^={\n/]+)(?:=\s*([^\n/]+))?", text(node))
            if match and "static" not in text(node) and not children(node, "computed_property"):
                stored[match[2]] = match
        source = "".join(text(node) for node in self.types[name])
        if decoder := self._decoder(name):
            return self._handwritten(name, decoder, stored)
        keys = self._cases(f"{name}.CodingKeys") or {prop: prop for prop in stored}
        fields = {}
        # A generated decoder ignores a property's default: only `?` makes a key optional.
        for prop, match in stored.items():
            if prop in keys and not (match[1] == "let" and match[4]):
                field = {"type": self._type(match[3], name)}
                fallback = re.search(rf"\b{prop} \?\? ({_LITERAL})", source)
                optional = match[3].strip().endswith("?")
                fields[keys[prop]] = (
                    with_default(field, fallback and fallback[1])
                    if optional
                    else field | {"required": True}
                )
        return {"fields": fields}

    def _handwritten(self, name: str, decoder, stored: dict) -> dict:
        body = text(decoder)
        keyed = dict(
            re.findall(
                _CONTAINER,
                body,
            )
        )
        table: dict = {"fields": {}}
        if "nestedContainer(" in body and ".textConfig" in body:
            table["prefers"], keyed = "text_config", {"container": "CodingKeys"}
        elif (
            "nestedContainer(" in body or "singleValueContainer" in body
        ) and name not in self.overrides["structs"]:
            self.unknown.add(f"containers of {name}")
        for statement in next(descendants(decoder, "statements")).named_children:
            plain = statement.type in ("assignment", "property_declaration") and " if " not in text(
                statement
            )
            for call in _DECODE.finditer(text(statement)):
                cases = self._cases(self._find(keyed.get(call["container"], "?"), name) or "")
                if call["case"] not in cases:
                    if name not in self.overrides["structs"]:
                        self.unknown.add(f"key {call['case']} of {name}")
                    continue
                lenient = call["before"] == "try?" or statement.type == "do_statement"
                field = {"type": "any" if lenient else self._type(call["type"], name)}
                if plain and not (call["optional"] or call["before"]):
                    field["required"] = True
                else:
                    declared = stored.get(call["case"])
                    field = with_default(field, call["default"] or (declared and declared[4]))
                table["fields"].setdefault(cases[call["case"]], field)
            for part in re.findall(r"(\w+)\(from: decoder\)", text(statement)):
                always = plain and "??" not in text(statement)
                table.setdefault("includes" if always else "otherwise", []).append(
                    self._type(part, name)
                )
        return table
