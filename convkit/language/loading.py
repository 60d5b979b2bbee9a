"""Finds the files of rule packs, and checks them only when they have changed."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

import onnx

from ..errors import RuleError
from .paths import BUILTIN, CHECKED, SCHEMA
from .rules import Document, Rules
from .specs.parsing import Located, texts_in

_MOST_CACHED = 64  # sets of rules


def load_rules(packs: Sequence[str | os.PathLike[str]] = ()) -> Rules:
    """Layers `packs` in order; with none, loads the packaged rules."""
    paths = [Path(pack) for pack in packs] or [BUILTIN]
    loaded = _load(paths)
    for document in (document for pack in loaded for document in pack if "lines" in document):
        for (holder, key), line in zip(texts_in(document), document.pop("lines"), strict=True):
            if line:
                holder[key] = Located(holder[key])
                holder[key].at = f"{document['file']}:{line}"
    return Rules(loaded, [file.absolute() for pack in {*paths, BUILTIN} for file in _files(pack)])


def fingerprint(pack: Path) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in _files(pack))).hexdigest()


def _load(packs: list[Path]) -> list[list[Document]]:
    files = [_files(pack) for pack in packs]
    builtin = _files(BUILTIN)
    engine = [*sorted(Path(__file__).parent.rglob("*.py")), SCHEMA]
    digest = hashlib.sha256(onnx.__version__.encode())
    try:
        for file in [*engine, *builtin, *(file for pack in files for file in pack)]:
            digest.update(file.read_bytes())
    except OSError as error:
        raise RuleError(f"{error.filename} cannot be read: {error.strerror}") from None
    place = hashlib.sha256(repr([Path.cwd() if packs != [BUILTIN] else "", builtin, files]).encode())
    cache = _cache_folder() / f"rules-{place.hexdigest()[:24]}.json"
    stamp = digest.hexdigest().encode()

    with contextlib.suppress(OSError):
        seal, _, text = cache.read_bytes().partition(b"\n")
        if seal == _seal(stamp, text):
            return list(json.loads(text))

    from .checking import checked_packs  # yaml is slow to import

    is_known_good = list(map(fingerprint, packs)) == CHECKED.read_text().split()  # so a first run starts quickly too
    documents = checked_packs(files, None if is_known_good else SCHEMA, lambda: _load([BUILTIN]))
    text = json.dumps(documents).encode()
    with contextlib.suppress(OSError):  # the seal makes a torn write harmless
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_bytes(_seal(stamp, text) + b"\n" + text)
        for stale in sorted(cache.parent.glob("rules-*.json"), key=lambda file: file.stat().st_atime)[:-_MOST_CACHED]:
            stale.unlink()
    return list(json.loads(text))


def _seal(stamp: bytes, text: bytes) -> bytes:
    return hashlib.sha256(stamp + text).hexdigest().encode()


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "convkit"


def _files(pack: Path) -> list[Path]:
    if pack.is_file():
        return [pack]
    if not pack.is_dir():
        raise RuleError(f"the rule pack {pack} does not exist")
    files = [
        file
        for file in sorted(pack.rglob("*"))
        if file.suffix.lower() in (".yaml", ".yml") and not any(p[0] == "." for p in file.relative_to(pack).parts)
    ]
    if not files:
        raise RuleError(f"the rule pack {pack} has no .yaml files")
    return files
