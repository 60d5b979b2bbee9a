"""Where the packaged rules and the schemas are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
DATA = _PACKAGE if (_PACKAGE / "schemas").is_dir() else _PACKAGE.parent  # installed, or in a checkout
BUILTIN = DATA / "rules"
SCHEMA = DATA / "schemas" / "rules.schema.json"
CHECKED = DATA / "schemas" / "checked-rules.sha256"  # of the packaged rules as they passed the project's tests


def is_packaged(place: str) -> bool:
    """Whether a rule's `file:line` is in the packaged rules."""
    return place.startswith(f"{BUILTIN.name}/") and (DATA / place.rpartition(":")[0]).exists()
