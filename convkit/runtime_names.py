"""Reads a runtime's version as users type it. LiteRT's packages count from 1.0 again, so a bare number can mean two."""

import re

from .errors import UsageError
from .language.specs.releases import Release, numbered

_LITERT, _TFLITE = "(?:ai.edge.)?litert", "(?:tf|tensorflow)(?:.?lite)?(?:.runtime)?"
_SPELLING = re.compile(f"(?:(?P<litert>{_LITERT})|(?P<tflite>{_TFLITE}))?[-_ =]*v?(.*)")


def release_named(text: str, releases: list[Release]) -> Release:
    """The newest of `releases` that this runtime has all of."""
    parts = _SPELLING.fullmatch(" ".join(text.lower().split()))
    if not parts or not (number := numbered(digits := parts[3])):
        raise UsageError(f"the oldest runtime is a version like 2.14 or litert-1.4, not `{text}`")
    packages = {name: release for release in releases for name in release.packages}
    if digits in packages and not parts["tflite"]:
        return packages[digits]
    if parts["litert"]:
        older = [release for name, release in packages.items() if (numbered(name) or ()) <= number]
        if not older:
            raise UsageError(f"the rules know no LiteRT as old as {digits}")
        return older[-1]
    if older := [release for release in releases if release.number <= number]:
        return older[-1]
    hint = f"; if you mean the LiteRT package, say litert-{digits}" * (bool(packages) and not parts["tflite"])
    raise UsageError(f"the rules know TensorFlow Lite from {releases[0].name} on, and {digits} is older{hint}")
