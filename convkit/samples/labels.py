"""Reads the names of a model's classes: from a file of `--labels`, or from the source's metadata_props."""

import ast
import contextlib
import csv
import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ..errors import ModelError

_KEYS = ("id2label", "names", "labels", "class_names", "classes", "categories")
_COLUMNS = ("displayname", "classname", "labelname", "name", "label", "class", "category")  # the likeliest first
_ID = re.compile("(class|label|category|target)?(id|idx|index|number|no)?(?<=.)")  # as a heading
_NUMBER, _WHOLE = re.compile(r"-?\d+(\.\d*)?"), re.compile(r"-?\d+(\.0*)?")
# Punctuation between two digits is part of a name, as in `1.5 mm`, `1:30` and `0 - 2`.
_NUMBER_FIRST = re.compile(r"(?P<number>\d+)(?:(?P<mark> *(?:[:,;.)](?!\d)|\t|- (?!\d)))\s*| +(?!-))(?P<name>\S.*)")
_NUMBER_LAST = re.compile(r"(?P<name>.*?[^\s:,;=])(?:(?P<mark> *(?:(?<!\d)[:,;=]|[:,;=] |\t))\s*| +)(?P<number>\d+)")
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
    except (ValueError, RecursionError, csv.Error) as error:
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
        return _listed(_from_yaml(text))
    if suffix == ".json" or re.fullmatch(r"""[{[]\s*["'{[].*|\{\s*\d+\s*:.*""", text, re.DOTALL):
        return _listed(_literal(text))
    if suffix == ".pbtxt":
        raise ValueError("a label map in protobuf's text format is not read; write `id: name` on each line of a .txt")
    if suffix in (".csv", ".tsv"):
        return _of_table(text)
    return _of_lines([line.strip() for line in text.splitlines()])


def _from_yaml(text: str) -> object:
    import yaml  # which a conversion needs for nothing else, once its rules are cached

    class Loader(yaml.BaseLoader):
        """Its base leaves a class that is called `no` as text."""

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
            _check_keys(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def _check_keys(keys: Iterable[object]) -> None:
    for key, count in Counter(keys).most_common(1):
        if count > 1:
            raise ValueError(f"the key `{str(key)[:80]}` occurs {count} times")


def _json_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    _check_keys(key for key, _ in pairs)
    return dict(pairs)


def _literal(text: str) -> object:
    """JSON, or what Python prints."""
    try:
        return json.loads(text, object_pairs_hook=_json_object)
    except json.JSONDecodeError as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(tree := ast.parse(text, mode="eval"))
        except (ValueError, SyntaxError, TypeError, MemoryError):
            raise ValueError(f"it is neither JSON nor a Python list or dict: {error}") from None
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Dict)):
        _check_keys(key.value for key in node.keys if isinstance(key, ast.Constant))
    return value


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
    if (numbered := _of_numbered_lines(list(filter(None, lines)))) is not None:
        return numbered
    if "" in lines:
        raise ValueError(
            f"the line after `{lines[lines.index('') - 1][:80]}` is empty, which may or may not be a class; "
            "remove it, or give it a name"
        )
    return lines


def _of_numbered_lines(lines: list[str]) -> list[str] | None:
    """None if the lines have no numbers, or if those are part of the names."""
    for form in (_NUMBER_FIRST, _NUMBER_LAST):
        matches = list(filter(None, map(form.fullmatch, lines)))
        numbers = [int(x["number"]) for x in matches]
        if 2 * len(matches) <= len(lines) or not _look_like_indices(numbers):
            continue
        if not any(x["mark"] for x in matches):
            # The words repeat in `1 star`, `2 stars` and in `level 1`, `level 2`, and hardly ever in numbered names.
            variety = len({x["name"].removesuffix("s") for x in matches}) / len(matches)
            if variety <= 0.5 or (form is _NUMBER_LAST and numbers == sorted(numbers)):
                continue
            if variety < 0.75 or form is _NUMBER_LAST:
                raise ValueError(
                    f"the number in `{matches[0][0][:80]}` may be the class's index or part of its name; "
                    "start each line with the index and a colon, as in `0: cat`"
                )
        for line in (line for line in lines if not form.fullmatch(line)):
            raise ValueError(f"most lines have a class's number, and `{line[:80]}` has none; write it as in `0: cat`")
        return _in_order([(number, x["name"]) for number, x in zip(numbers, matches, strict=True)])
    return None


def _look_like_indices(numbers: list[int]) -> bool:
    """Whether they count from 0 or 1 with few gaps, as those of `20 mph` and `30 mph` do not."""
    return sorted(set(numbers))[:2] in ([0, 1], [1, 2]) and max(numbers) < 1.25 * len(numbers) + 1


def _of_table(text: str) -> list[str]:
    text = re.sub(r"\Asep=.\s+", "", text)  # a line for Excel
    tables = (
        [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text, None), delimiter=x)] for x in "\t;,"
    )
    rows = max(([row for row in table if any(row)] for table in tables), key=_usual_width)
    if len(rows) < 2:
        return rows[0] if rows else []
    start = _first_class_row(rows)
    titles, rows = rows[start - 1] if start else [], rows[start:]
    columns = list(zip_longest(*rows, fillvalue=""))
    titles = [*titles, *[""] * len(columns)][: len(columns)]
    numeric = [i for i, cells in enumerate(columns) if _is_numeric(cells)]
    texts = [i for i, cells in enumerate(columns) if any(cells) and i not in numeric]
    headed = [i for name in _COLUMNS for i in texts or numeric if _heading(titles[i]) == name]
    if not headed and len(texts) > 1:
        raise ValueError("it has several columns of text; put the heading `name` above the one with the names")
    column = (headed or texts or [len(columns) - 1])[0]
    if "" in (names := list(columns[column])):
        raise ValueError(f"the row `{','.join(rows[names.index('')])[:80]}` has no name")
    others = {f"`{titles[i]}`" if titles[i] else str(i + 1): i for i in numeric if i != column}
    is_alone = not start and len(others) == 1
    ids = {title: columns[i] for title, i in others.items() if is_alone or _ID.fullmatch(_heading(titles[i]))}
    return _by_ids(names, ids) if ids else _by_rows(names, {title: columns[i] for title, i in others.items()})


def _first_class_row(rows: list[list[str]]) -> int:
    """That after the headings, if there are any."""
    width = _usual_width(rows)
    for start, row in enumerate(rows[: min(_MOST_TITLES if width > 1 else 1, len(rows) - 1)], 1):
        has_heading = len(row) >= width and any(_heading(x) in _COLUMNS for x in row)
        if has_heading and not any(map(_WHOLE.fullmatch, row)):  # or else a class is called so
            return start
    below = zip(rows[0], zip_longest(*rows[1:], fillvalue=""), strict=False)
    has_words_over_numbers = any(x and not _NUMBER.fullmatch(x) and _is_numeric(cells) for x, cells in below)
    return int((width > 1 and has_words_over_numbers) or rows[0] == ["", "0"])  # the latter is a list from pandas


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _is_numeric(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(_NUMBER.fullmatch(x)) for x in cells) > sum(map(bool, cells))


def _usual_width(rows: list[list[str]]) -> int:
    return next((width for width, _ in Counter(map(len, rows)).most_common(1)), 0)


def _by_ids(names: list[str], columns: Mapping[str, Sequence[str]]) -> list[str]:
    orders = set[tuple[str, ...]]()
    for title, cells in columns.items():
        for name in (name for name, cell in zip(names, cells, strict=True) if not _WHOLE.fullmatch(cell)):
            raise ValueError(f"`{name[:80]}` has no whole number in column {title}")
        ids = [int(x.partition(".")[0]) for x in cells]
        if min(ids) not in (0, 1) and ids != sorted(ids):
            raise ValueError(f"the ids in column {title} start at {min(ids)} and are not sorted, so they give no order")
        orders.add(tuple(_in_order(list(zip(ids, names, strict=True))) if min(ids) in (0, 1) else names))
    if len(orders) > 1:
        raise ValueError(f"the columns {' and '.join(columns)} number the classes differently; remove all but one")
    return list(orders.pop())


def _by_rows(names: list[str], columns: Mapping[str, Sequence[str]]) -> list[str]:
    """The rows give the order, unless one of these columns of numbers may give another."""
    for title, cells in columns.items():
        numbers = [int(x.partition(".")[0]) for x in cells if _WHOLE.fullmatch(x)]
        if len(set(numbers)) == len(numbers) and _look_like_indices(numbers) and numbers != sorted(numbers):
            raise ValueError(
                f"column {title} may or may not hold the classes' indices; give it the heading `id`, or remove it"
            )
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
