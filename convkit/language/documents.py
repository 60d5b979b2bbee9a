"""Reads a YAML file into plain data that remembers its lines."""

import ast
import contextlib
import json
import re
from pathlib import Path
from typing import Any

import yaml

from .evaluation import syntax
from .problems import Problem

MOST_VALUES = 200_000
DEEPEST_NESTING = 50
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None, ".inf": 1e999, "-.inf": -1e999}
_INTEGER = re.compile(r"[-+]?\d{1,30}")
_FLOAT = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")
_BARE_TENSOR = re.compile(r"(?<=: )((?:const )?(?:[fiu]\d+|bool)\[[^\]]*\](?: in [^,}]+| = \[[^\]]*\])?)")
_STRAYS = {
    r" *(\t)\s*[^\s#]": "this line is indented with a tab; use spaces",
    r"[^#]*?(\xa0)": "this is a no-break space; use a plain one",
    r"(```)": "this is a Markdown fence; remove it",
}
_PLAIN_TAGS = re.compile(r"tag:yaml.org,2002:(str|seq|map|int|float|bool|null)")


class Text(str):
    line: int


class Items(list[Any]):
    line: int


class Entries(dict[str, Any]):
    line: int


class _Loader(yaml.composer.Composer, getattr(yaml, "CBaseLoader", object)):  # type: ignore[misc]
    """libyaml's fast parser under the composer in Python, which raises on deep nesting where libyaml's would crash."""

    def __init__(self, text: bytes) -> None:
        yaml.CBaseLoader.__init__(self, text)
        self.anchors = {}


class _Unreadable(Exception):
    pass


class _Reader:
    def __init__(self, file: str, problems: list[Problem]) -> None:
        self.file, self.problems, self.values_left = file, problems, MOST_VALUES

    def read(self, node: yaml.Node, depth: int) -> Any:
        line = node.start_mark.line + 1
        self.values_left -= 1
        if self.values_left < 0 or depth > DEEPEST_NESTING:
            limit = f"{MOST_VALUES:,} values, {DEEPEST_NESTING} deep"
            raise _Unreadable(Problem(self.file, line, f"with its aliases expanded, the file exceeds {limit}"))
        if node.tag and not _PLAIN_TAGS.fullmatch(node.tag):
            raise _Unreadable(Problem(self.file, line, f"the tag `{node.tag}` is not allowed in a rule file"))
        value: Text | Items | Entries
        if isinstance(node, yaml.MappingNode):
            value = self._mapping(node, depth)
        elif isinstance(node, yaml.SequenceNode):
            value = Items(self.read(item, depth + 1) for item in _rejoined(node))
        elif not node.style and node.value.lower() in _WORDS:  # type: ignore[attr-defined]
            return _WORDS[node.value.lower()]
        elif not node.style and (_INTEGER.fullmatch(node.value) or _FLOAT.fullmatch(node.value)):  # type: ignore[attr-defined]
            return int(node.value) if _INTEGER.fullmatch(node.value) else float(node.value)
        else:
            value = Text(node.value)
            line += node.style in ("|", ">")  # type: ignore[attr-defined]
        value.line = line
        return value

    def _mapping(self, node: yaml.MappingNode, depth: int) -> Entries:
        entries, merged = Entries(), list[Any]()
        for key_node, value_node in node.value:
            key = Text(key_node.value)
            key.line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode):
                raise _Unreadable(Problem(self.file, key.line, "a key must be text; put it in quotes"))
            if key == "<<" and not key_node.style:
                value = self.read(value_node, depth + 1)
                merged += value if isinstance(value, Items) else [value]
                if not all(isinstance(other, Entries) for other in merged):
                    raise _Unreadable(Problem(self.file, key.line, "`<<` takes a mapping, or a list of mappings"))
                continue
            if key in entries:
                self.problems.append(Problem(self.file, key.line, f"duplicate key `{key}`; remove or rename one"))
            entries[key] = self.read(value_node, depth + 1)
        for other in merged:  # a mapping's own keys win, and then the earlier of the merged ones
            entries.update({key: value for key, value in other.items() if key not in entries})
        return entries


def _rejoined(sequence: yaml.SequenceNode) -> list[yaml.Node]:
    """In `[max(a, b) > 1]` YAML sees two items, and the author one."""
    items: list[yaml.Node] = []
    for item in sequence.value:
        last = items[-1] if items and sequence.flow_style else None
        is_open = isinstance(last, yaml.ScalarNode) and last.value.count("(") > last.value.count(")")
        if last and is_open and isinstance(item, yaml.ScalarNode):
            text = repr(item.value) if item.style else item.value
            items[-1] = yaml.ScalarNode(last.tag, f"{last.value}, {text}", last.start_mark)
        else:
            items.append(item)
    return items


def _misspelt(error: yaml.MarkedYAMLError, path: Path, file: str) -> Problem:
    """Most often an expression has a character that means something to YAML. The message then shows the fix."""
    row, column = (error.problem_mark.line, error.problem_mark.column) if error.problem_mark else (0, 0)
    if "single document" in (error.context or ""):
        return Problem(file, row + 1, "a rule file holds one document; remove this `---`")
    lines = [line.decode(errors="replace") for line in path.read_bytes().splitlines()[: row + 1]]
    for number, line in enumerate(lines, 1):  # YAML may stumble only some lines later
        for pattern, message in _STRAYS.items():
            if found := re.match(pattern, line):
                return Problem(file, number, message, found.start(1))
    mend = "check the indentation, and quote an expression that has `: ` or stands inside brackets"
    source = "".join(lines[row:])
    if (quoted := _BARE_TENSOR.sub(r'"\1"', source)) != source and "{" in source:
        mend = f"inside {{...}}, put each tensor in quotes\n{quoted}"
    elif parts := re.fullmatch(r"([\s-]*)(\w[^:]*): +(.+?)\s*", source):
        indent, key, text = parts.groups()
        with contextlib.suppress(syntax.BadSyntax):
            tree = syntax.parse(text)
            if key in ("when", "requires") and isinstance(tree, ast.List):
                items = [f"\n{' ' * len(indent)}  - {_quoted(ast.unparse(item))}" for item in tree.elts]
                mend = f"inside [...] YAML reads quotes and brackets itself, so write\n{indent}{key}:{''.join(items)}"
            elif "{" not in text and _quoted(text) != text:
                mend = f"put the expression in quotes\n{indent}{key}: {_quoted(text)}"
    return Problem(file, row + 1, f"this is not valid YAML: {error.problem}; {mend}", column)


def _quoted(text: str) -> str:
    return json.dumps(text) if re.search(r"""^[][*'"]|: | #""", text) else text


def read_document(path: Path, file: str, problems: list[Problem]) -> Any:
    """The file's data, with YAML 1.2's scalars: `1e-5` is a number, and `no` is text. None if it is unreadable."""
    try:
        root = yaml.compose(path.read_bytes(), Loader=_Loader if yaml.__with_libyaml__ else yaml.BaseLoader)
        return Entries() if root is None else _Reader(file, problems).read(root, 0)
    except yaml.MarkedYAMLError as error:
        problems.append(_misspelt(error, path, file))
    except yaml.YAMLError as error:
        problems.append(Problem(file, 1, f"this is not UTF-8 text: {' '.join(str(error).split())}"))
    except RecursionError:
        problems.append(Problem(file, 1, f"the file nests more than {DEEPEST_NESTING} deep"))
    except _Unreadable as error:
        problems.append(error.args[0])
    return None
