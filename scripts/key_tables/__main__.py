"""Usage: python -m scripts.key_tables {mlx-swift,mistral.rs} CHECKOUT VERSION"""

import argparse
import json
import re
import tomllib
from pathlib import Path

from scripts.key_tables import rust, swift
from validate_model.runtimes.registry import DATA

READERS = {"mlx-swift": swift.Reader, "mistral.rs": rust.Reader}


def tables(runtime: str, checkout: Path) -> dict:
    overrides = tomllib.loads((Path(__file__).parent / "overrides.toml").read_text())[runtime]
    reader = READERS[runtime](checkout, overrides)
    architectures = reader.architectures()
    structs, wanted = {}, [name for names in architectures.values() for name in names]
    processors = reader.processors() if hasattr(reader, "processors") else {}
    wanted += processors.values()
    while wanted:
        if (name := wanted.pop()) not in structs:
            structs[name] = reader.struct(name) | overrides.get("structs", {}).get(name, {})
            wanted += re.findall(r"@([\w.:]+)", json.dumps(structs[name]))
    # A construct that nobody has looked at must not turn into a silent guess.
    if reader.unknown:
        raise SystemExit("add to overrides.toml:\n  " + "\n  ".join(sorted(reader.unknown)))
    found = {"architectures": architectures, "processors": processors}
    return {key: table for key, table in found.items() if table} | {
        "structs": dict(sorted(structs.items()))
    }


def compact(value: object, depth: int = 0) -> str:
    """One line per field, so that a new release shows as a readable diff."""
    if not isinstance(value, dict) or not value or isinstance(value.get("type"), str):
        return json.dumps(value)
    lines = (
        f"{' ' * (depth + 1)}{json.dumps(k)}: {compact(v, depth + 1)}" for k, v in value.items()
    )
    return "{\n" + ",\n".join(lines) + f"\n{' ' * depth}}}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=READERS)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("version")
    given = parser.parse_args()
    text = compact(tables(given.runtime, given.checkout)) + "\n"
    (DATA / f"{given.runtime}-{given.version}.json").write_text(text)
