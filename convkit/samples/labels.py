"""Reads the names of a model's classes: from a file of `--labels`, or from the source's metadata_props."""

import ast
import contextlib
import csv
import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import yaml

from ..errors import ModelError

_KEYS = ("id2label", "names", "labels", "class_names", "classes", "categories")
_COLUMNS = ("displayname", "classname", "labelname", "name", "label", "class", "category")  # the likeliest first
_NUMBERED = re.compile(r"(\d+)(?:\s*[:,;.\t]\s*|\s+)(\S.*)")
_MOST_TITLES = 10  # rows above a table's headings
_LARGEST_FILE = 2**26  # bytes
_MOST_UNNAMED = 1000  # classes that numbered labels skip, as COCO's do


def read_labels(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise ValueError("it is too large for a list of names")
        text = content.decode(json.detect_encoding(content))
        if "\0" in text:
            raise ValueError("it is not text")
        return checked_labels(_parsed(text.strip(), path.suffix.lower()))
    except OSError as error:
        raise ModelError(f"cannot read the labels {path}: {error.strerror}") from None
    except UnicodeError:
        raise ModelError(f"the labels {path} are not UTF-8 text; save them as that") from None
    except (ValueError, RecursionError, csv.Error, yaml.YAMLError) as error:
        raise ModelError(f"cannot read the labels {path}: {error}") from None


def checked_labels(labels: Sequence[str]) -> list[str]:
    """The file that apps read has a name on each line, so a class without one is called by its number."""
    if not any(labels):
        raise ValueError("there is no name in it")
    return [" ".join(label.splitlines()) or str(i) for i, label in enumerate(labels)]


def labels_among(properties: Mapping[str, str]) -> Iterator[tuple[list[str], bool]]:
    """Each way to read class names out of a model's properties, and whether that way is the only one."""
    for text in (value.strip() for key in _KEYS for name, value in properties.items() if name.lower() == key):
        with contextlib.suppress(ValueError, RecursionError):
            if text.startswith(("{", "[")):
                yield checked_labels(_listed(_literal(text))), True
            else:
                yield from ((checked_labels([x.strip() for x in text.split(at)]), False) for at in ("\n", ",", None))


def _parsed(text: str, suffix: str) -> list[str]:
    if suffix in (".yaml", ".yml"):
        return _listed(yaml.load(text, yaml.BaseLoader))  # which leaves a class that is called `no` as text
    if suffix == ".json" or re.fullmatch(r"""[{[]\s*["'{[].*|\{\s*\d+\s*:.*""", text, re.DOTALL):
        return _listed(_literal(text))
    if suffix in (".csv", ".tsv"):
        return _of_table(text)
    return _of_lines([line.strip() for line in text.splitlines()])


def _literal(text: str) -> object:
    """JSON, or what Python prints."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, MemoryError):
            raise ValueError(f"it is neither JSON nor a Python list or dict: {error}") from None


def _listed(value: object) -> list[str]:
    if isinstance(value, list | tuple):
        if value and all(isinstance(x, dict) and "id" in x for x in value):  # as COCO's categories are
            return _in_order([(int(_name(x["id"])), _name(x)) for x in value])
        return list(map(_name, value))
    if isinstance(value, dict):
        if all(str(key).isdecimal() for key in value):
            return _in_order([(int(key), _name(name)) for key, name in value.items()])
        if key := next((key for key in _KEYS if isinstance(value.get(key), dict | list)), None):
            return _listed(value[key])
        if all(
            isinstance(x, int | str) and str(x).isdecimal() for x in value.values()
        ):  # as torchvision's class_to_idx is
            return _in_order([(int(index), _name(name)) for name, index in value.items()])
    raise ValueError(f"it holds no list of names and no mapping of numbers to names, also not as {', '.join(_KEYS)}")


def _name(value: object) -> str:
    """A list is an identifier and then a name, as in Keras's imagenet_class_index.json."""
    name = value[-1] if isinstance(value, list) and value else value.get("name") if isinstance(value, dict) else value
    if not isinstance(name, str | int | float):
        raise ValueError(f"one of its classes is a {type(value).__name__} without a name")
    return str(name).strip()


def _of_lines(lines: list[str]) -> list[str]:
    matches = [_NUMBERED.fullmatch(line) for line in lines if line]
    numbered = [(int(match[1]), match[2]) for match in matches if match]
    numbers = sorted(number for number, _ in numbered)
    # Names such as `20 mph` start with a number too, but do not count from 0 or 1 with few gaps.
    if len(numbers) == len(matches) > 1 and numbers[:2] in ([0, 1], [1, 2]) and numbers[-1] < 1.25 * len(numbers) + 1:
        return _in_order(numbered)
    if "" in lines:
        raise ValueError(
            f"the line after `{lines[lines.index('') - 1][:80]}` is empty, which may or may not be a class; "
            "remove it, or give it a name"
        )
    return lines


def _of_table(text: str) -> list[str]:
    text = re.sub(r"\Asep=.\s+", "", text)  # a line for Excel
    tables = (
        [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text, None), delimiter=x)] for x in "\t;,"
    )
    rows = max(([row for row in table if any(row)] for table in tables), key=_usual_width)
    width = _usual_width(rows)
    for start, row in enumerate(rows[: _MOST_TITLES if width > 1 else 1]):
        headings, body = [re.sub(r"[\W_]", "", cell.lower()) for cell in row], rows[start + 1 :]
        columns = (headings.index(name) for name in _COLUMNS if name in headings)
        found = [i for i in columns if not all(x[i].isdecimal() for x in body if i < len(x))]
        if found and len(row) >= width and not any(map(str.isdecimal, row)):  # or else a class is called so
            return _of_column(body, found[0])
    if len(rows) == 1:
        return rows[0]
    texts = {i for row in rows for i, cell in enumerate(row) if cell and not cell.isdecimal()}
    if len(texts) > 1:
        raise ValueError("it has several columns of text; put the heading `name` above the one with the names")
    return _of_column(rows, min(texts, default=0))


def _usual_width(rows: list[list[str]]) -> int:
    return next((width for width, _ in Counter(map(len, rows)).most_common(1)), 0)


def _of_column(rows: list[list[str]], column: int) -> list[str]:
    """The names in one column. The first other column that numbers the rows from 0 or 1 gives their order."""
    if short := next((row for row in rows if len(row) <= column or not row[column]), None):
        raise ValueError(f"the row `{','.join(short)[:80]}` has no name")
    names = [row[column] for row in rows]
    for i, cells in enumerate(zip(*rows, strict=False)):
        if i != column and all(map(str.isdecimal, cells)) and min(map(int, cells)) < 2:
            return _in_order(list(zip(map(int, cells), names, strict=True)))
    return names


def _in_order(numbered: list[tuple[int, str]]) -> list[str]:
    """Numbers from 1 without a gap only count the names."""
    names = dict(numbered)
    for number, count in Counter(number for number, _ in numbered).most_common(1):
        if count > 1:
            raise ValueError(f"{count} names have the number {number}")
    first, last = min(names, default=0), max(names, default=-1)
    if first < 0 or last >= len(names) + _MOST_UNNAMED:
        raise ValueError(f"its {len(names)} names have numbers from {first} to {last}, which are not class indices")
    return [names.get(i, "") for i in range(first == 1 and last == len(names), last + 1)]
