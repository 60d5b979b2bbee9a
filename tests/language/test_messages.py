"""What `convkit check` prints. A snapshot is a pack, dashes, and the output. UPDATE_SNAPSHOTS=1 renews them."""

import os
from pathlib import Path

import pytest
import yaml

from convkit.cli import main

DASHES = "\n--------\n"


@pytest.mark.parametrize("file", sorted(Path(__file__).with_name("snapshots").iterdir()), ids=lambda file: file.stem)
def test_snapshot(file, tmp_path, monkeypatch, capsys):
    if file.stem.startswith("yaml") and not yaml.__with_libyaml__:
        pytest.skip("the parser in Python words its errors differently")
    pack, _, expected = file.read_text().partition(DASHES)
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(f"{pack}\n")
    assert main(["check", "mine.yaml"]) == 1
    out, err = capsys.readouterr()
    if os.environ.get("UPDATE_SNAPSHOTS"):
        file.write_text(pack + DASHES + err + out)
    else:
        assert err + out == expected
