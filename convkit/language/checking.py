"""Reads rule packs and reports all their mistakes in one run."""

import json
import re
from collections.abc import Callable, Iterator
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import onnx

from ..errors import RuleError, nearest
from . import signatures
from .documents import Entries, read_document
from .evaluation.syntax import as_written, heading_name
from .lint import mistakes
from .paths import BUILTIN, DATA, is_packaged
from .private_names import resolve_private_names
from .problems import Problem
from .rules import Document, Rules, named_bodies
from .specs.parsing import texts_in

_SECTIONS = (
    "converters",
    "rewrites",
    "macros",
    "constants",
    "ops",
    "quantization",
    "traits",
    "operators",
    "targets",
    "releases",
)
_FLAGS = {"yes": True, "on": True, "no": False, "off": False}  # only where the schema wants a flag; elsewhere text
_UNKNOWN = re.compile(r"unknown [^`]*`(?:onnx\.)?([^`]+)`")


def checked_packs(
    packs: list[list[Path]], schema_file: Path | None, packaged: Callable[[], list[list[Document]]]
) -> list[list[Document]]:
    """`packaged` gives the packs that `extends: builtin` stands for, which are checked already.

    Without a schema the packs are known to have no mistake, and are only read.
    """
    problems: list[Problem] = []
    validator, unreadable = schema_file and _validator(schema_file), b""
    dropped: set[str] = set()  # the names whose definitions the schema forbids
    loaded: list[list[Document]] = [[] for _ in packs]
    for pack, files in zip(loaded, packs, strict=True):
        for path in files:
            file = path.relative_to(DATA).as_posix() if path.is_relative_to(BUILTIN) else str(path)
            document = read_document(path, file, problems)
            if document is not None and (not validator or _conform(document, file, validator, problems, dropped)):
                resolve_private_names(document, file)
                pack.append(_located(document, file, path.parent))
            else:
                unreadable += path.read_bytes()
        problems += _duplicates(pack)
    extends = any("extends" in document for document in loaded[0]) or b"extends: builtin" in unreadable
    rules = Rules([*(packaged() if extends else []), *loaded])
    problems += _disable_cases(rules.packs)
    for problem in mistakes(rules, [document for pack in loaded for document in pack]) if validator else ():
        # What an unreadable file may define is not reported as unknown.
        unknown = _UNKNOWN.match(problem.message)
        if unknown and as_written(unknown[1]) in dropped:
            continue
        if not (unknown and re.search(rb"\b%b ?[:(\n]" % re.escape(unknown[1].encode()), unreadable)):
            problems.append(problem)
    if problems:
        problems = sorted(set(problems), key=lambda problem: problem[:3])
        heading = f"the rules have {len(problems)} mistake{'s' if len(problems) > 1 else ''}:"
        advice = [] if unreadable or rules.ops else ["to build on the packaged rules, add `extends: builtin`"]
        raise RuleError("\n\n".join([heading, *map(str, problems), *advice]))
    for entry in (entry for pack in loaded for document in pack for entry in document.get("converters", [])):
        versions = rules.converter_of(entry).versions
        # The cache is renewed when onnx changes, but not when ONNX Runtime does.
        if all(isinstance(version.schema, onnx.defs.OpSchema) for version in versions):
            entry["signatures"] = signatures.to_json(versions)
    for document in (document for pack in loaded for document in pack if not is_packaged(f"{document['file']}:1")):
        names = [name for section in ("traits", "quantization", "ops", "macros") for name in document.get(section, {})]
        document["names_at"] = {heading_name(name): f"{document['file']}:{name.line}" for name in names}
        document["lines"] = [getattr(holder[key], "line", 0) for holder, key in texts_in(document)]
    return rules.packs


def _validator(file: Path) -> Any:
    """In its schema each reference gives way to what it names, since looking them up is slow."""
    import jsonschema

    parts = []

    def noted(part: dict[str, Any]) -> dict[str, Any]:
        parts.append(part)
        return part

    schema = json.loads(file.read_bytes(), object_hook=noted)
    for part in parts:
        while "$ref" in part:
            part.update(reduce(getitem, part.pop("$ref").split("/")[1:], schema))
    return jsonschema.Draft202012Validator(schema)


def _conform(document: Any, file: str, validator: Any, problems: list[Problem], dropped: set[str]) -> bool:
    """Reports what the schema forbids and takes it out, so that the rest can still be checked."""
    broken = set()
    for error in list(validator.iter_errors(document)):
        owners = [document]
        for step in error.absolute_path:
            keys = [key for key in owners[-1] if key == step and isinstance(step, str)]
            owners += [*keys, owners[-1][step]]  # a number or a null has no line, but its key has
        line = next((owner.line for owner in reversed(owners) if hasattr(owner, "line")), 1)
        if error.validator_value == "boolean" and str(error.instance).lower() in _FLAGS:
            owners[-3][error.absolute_path[-1]] = _FLAGS[error.instance.lower()]
        elif error.validator == "additionalProperties":
            allowed = error.schema["properties"]
            for key in [key for key in error.instance if key not in allowed]:
                is_torn = key.count(")") > key.count("(")
                hint = "; inside {...}, quote an expression that has a comma" if is_torn else nearest(key, allowed)
                hint = hint or f"; the keys here are {', '.join(allowed)}"
                problems.append(Problem(file, key.line, f"unknown key `{key}`{hint}"))
        elif error.validator != "oneOf" or isinstance(error.instance, dict):
            problems.append(Problem(file, line, _explain(error)))
            broken.add(tuple(error.absolute_path)[:2])
    if any(len(path) < 2 for path in broken):
        return False
    for section, key in sorted(broken, reverse=True):
        del document[section][key]
        if isinstance(key, str):
            dropped.add(heading_name(key))
    return True


def _as_decimal(text: str) -> str:
    if re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}", text):
        return f"; write it in decimal, as {int(text, 16)}"
    return "; write it in decimal digits, without a unit" if re.fullmatch(r"[\d.]+ ?[kKMG]i?B?", text) else ""


def _explain(error: Any) -> str:
    key = next((f"`{step}`" for step in reversed(error.absolute_path) if isinstance(step, str)), "the file")
    if error.absolute_path and isinstance(error.absolute_path[-1], int):
        key = f"an item of {key}"
    if error.validator == "oneOf":
        return "a body needs either `emit` or `cases`"
    if error.validator == "enum":
        options = [str(option) for option in error.validator_value]
        return f"{key} cannot be `{error.instance}`" + (nearest(str(error.instance), options) or f"; use {options}")
    if error.validator == "type":
        kinds = {"object": "a mapping", "array": "a list", "string": "text", "integer": "a whole number"}
        kinds["boolean"] = "true or false"
        wanted = [error.validator_value] if isinstance(error.validator_value, str) else error.validator_value
        advice = _as_decimal(str(error.instance)) if "integer" in wanted else ""
        return f"{key} must be {' or '.join(kinds.get(kind, kind) for kind in wanted)}{advice}"
    return f"in {key}: {error.message[:200]}"


def _located(document: Document, file: str, folder: Path) -> Document:
    """Gives each rule and each case its `at`, since plain data has no lines."""
    for _, body in named_bodies(document):
        if isinstance(body, Entries):
            body["at"] = f"{file}:{body.line}"
            if "examples" in body:
                body["examples_at"] = [f"{file}:{example.line}" for example in body["examples"]]
    for target in (target for target in document.get("targets", {}).values() if "templates" in target):
        target["template_folders"] = dict.fromkeys(target["templates"], str(folder.absolute()))
    document["file"] = file
    document["macros_at"] = [f"{file}:{heading.line}" for heading in document.get("macros", {})]
    return document


def _disable_cases(packs: list[list[Document]]) -> Iterator[Problem]:
    """Marks the cases that a later pack lists under `disables`. Gives a problem for each that does not exist."""
    for position, document in ((i, x) for i, pack in enumerate(packs) for x in pack if "disables" in x):
        earlier = [named for pack in packs[:position] for other in pack for named in named_bodies(other)]
        for rule, names in document["disables"].items():
            cases = [x for own, body in earlier if own == rule for x in body.get("cases", []) if "name" in x]
            known = dict.fromkeys(case["name"] for case in cases)
            for case in cases:
                case["is_disabled"] = case.get("is_disabled") or case["name"] in names
            for name in (name for name in names if name not in known):
                hint = f"; it has {', '.join(known)}" if known else nearest(rule, dict(earlier).keys() - {rule})
                yield Problem(document["file"], name.line, f"no earlier `{rule}` has a case `{name}`{hint}")


def _duplicates(pack: list[Document]) -> Iterator[Problem]:
    first: dict[tuple[str, str], str] = {}
    for document in pack:
        for section in _SECTIONS:
            for entry in document.get(section, []):
                if section == "converters":
                    name = f"{entry['op']}` since opset `{entry.get('since', 1)}"
                else:
                    name = entry["name"] if section == "rewrites" else heading_name(entry)
                if (section, name) in first:
                    message = f"`{name}` is already among this pack's {section}, at {first[section, name]}"
                    yield Problem(document["file"], entry.line, message)
                first.setdefault((section, name), f"{document['file']}:{entry.line}")
