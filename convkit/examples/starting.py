"""Starts a rule pack."""

import shutil
from pathlib import Path

from ..errors import ConvkitError
from ..language.paths import SCHEMA


def start_pack(folder: Path) -> Path:
    """Writes a worked example, and beside it the schema that editors complete from."""
    if existing := [*folder.glob("*.y*ml"), *folder.glob(SCHEMA.name)]:
        raise ConvkitError(f"{existing[0]} exists already; name a new folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(SCHEMA, folder / SCHEMA.name)
        return shutil.copyfile(Path(__file__).with_name("starter.yaml"), folder / "rules.yaml")
    except OSError as error:
        raise ConvkitError(f"cannot write to {folder}: {error.strerror}") from None
