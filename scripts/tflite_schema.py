"""Writes convkit's table of the TFLite schema, from the source of the `tflite` package. Run it after an upgrade."""

import ast
import json
import re
from pathlib import Path

import tflite

TABLE = Path(__file__).parents[1] / "convkit" / "backends" / "tflite" / "schema.json"
FORMATS = {  # of flatbuffers' number types, for `struct`
    "Bool": "?",
    "Int8": "b",
    "Uint8": "B",
    "Int16": "h",
    "Uint16": "H",
    "Int32": "i",
    "Uint32": "I",
    "Int64": "q",
    "Uint64": "Q",
    "Float32": "f",
    "Float64": "d",
    "UOffsetTRelative": "I",
}
# What LiteRT's schema has gained since the package's last release.
NEWER_TABLES = {
    "BlockwiseQuantization": {
        "scales": [0, "i", 0, False, ""],
        "zero_points": [1, "i", 0, False, ""],
        "block_size": [2, "i", 0, False, ""],
        "block_shape": [3, "I", 0, True, "i"],
    }
}
NEWER_MEMBERS = {"QuantizationDetails": {"BlockwiseQuantization": 2}}


def fields(table, source):
    """Each field as the arguments of `schema.Field`, read from the function that adds it to a builder."""
    elements = dict(re.findall(r"def (\w+)AsNumpy\(.*?number_types\.(\w+)Flags, o\)", source, re.DOTALL))
    adders = re.findall(rf"def {table}Add(\w+)\(.*\s+builder\.Prepend(\w+)Slot\((\d+), .*, (\S+)\)", source)
    found = {}
    for name, kind, slot, text in adders:
        default = ast.literal_eval(text) or 0
        default = bool(default) if kind == "Bool" else float(default) if kind.startswith("Float") else default
        element = FORMATS[elements[name]] if name in elements else ""
        snake_case = re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
        found[snake_case] = [int(slot), FORMATS[kind], default, kind == "UOffsetTRelative", element]
    return found


def schema_text():
    """JSON with a line for each table and each enum."""
    schema = {"enums": {}, "tables": dict(NEWER_TABLES)}
    for file in sorted(Path(tflite.__file__).parent.glob("*.py"), key=lambda file: file.name):
        source = file.read_text("utf-8")
        if f"def {file.stem}Start(" in source:
            schema["tables"][file.stem] = fields(file.stem, source)
        elif members := re.findall(r"^    (\w+) = (-?\d+)$", source, re.MULTILINE):
            schema["enums"][file.stem] = {name: int(code) for name, code in members} | NEWER_MEMBERS.get(file.stem, {})
    sections = [
        f'"{section}": {{\n' + ",\n".join(f'  "{name}": {json.dumps(entry)}' for name, entry in entries.items()) + "\n}"
        for section, entries in schema.items()
    ]
    return "{\n" + ",\n".join(sections) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(schema_text(), "utf-8", newline="\n")
