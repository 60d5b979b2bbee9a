"""The docs' commands, Python and YAML run, their links lead somewhere, and their tables are current."""

import json
import re
import runpy
import shlex
import textwrap
from pathlib import Path

import pytest

from convkit import load_rules
from convkit.cli import main
from convkit.examples import check_rules
from convkit.report.support import WITHOUT_CONVERTER, support_table

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}


def blocks(name, language=r"\w+"):
    return re.findall(rf"^```({language})\n(.*?)^```", PAGES[name].read_text("utf-8"), re.DOTALL | re.MULTILINE)


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    """A block that starts with a file's name writes or changes it. In what a command prints, `...` is any text."""
    monkeypatch.chdir(tmp_path)
    for language, text in blocks("tutorial.md"):
        first, *lines = text.splitlines(keepends=True)
        file = Path(first[2:].strip())
        if language == "diff":
            old, new = ("".join(line[1:] for line in lines if line[0] in kinds) for kinds in (" -", " +"))
            assert old in file.read_text()
            file.write_text(file.read_text().replace(old, new))
        elif language != "console":
            file.write_text(text)
        for command, shown in re.findall(r"^\$ (.*)\n([^$]*)", text * (language == "console"), re.MULTILINE):
            program, *arguments = shlex.split(command)
            if program == "python":
                runpy.run_path(*arguments)
                continue
            status, printed = main(arguments), "".join(capsys.readouterr()).replace("\\", "/")
            assert status == shown.startswith("error"), printed
            assert re.search(".*".join(map(re.escape, shown.split("..."))), printed, re.DOTALL), printed
    assert Path("net.html").exists()


@pytest.mark.parametrize("name", ["README.md", "language.md", "op-table.md"])
def test_packs_load_and_their_examples_pass(name, tmp_path):
    assert blocks(name, "yaml")
    for _, text in blocks(name, "yaml"):
        (tmp_path / "rules.yaml").write_text(text if "extends:" in text else f"extends: builtin\n{text}")
        rules = load_rules([tmp_path])
        assert "examples" not in text or check_rules(rules)[0] == []


def test_the_pieces_of_a_target_load(tmp_path):
    whole, *pieces = (text for _, text in blocks("targets.md", "yaml"))
    text, parent = f"extends: builtin\n{whole}", "acme"
    for i, piece in enumerate(pieces):  # each adds to those before it
        text += f"  piece{i}:\n    extends: {parent}\n    writes: [commands]\n{textwrap.indent(piece, '    ')}"
        parent = f"piece{i}"
    (tmp_path / "rules.yaml").write_text(text)
    assert load_rules([tmp_path]).targets[parent].edges


def test_the_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "make_model.py"))["main"](Path("model.onnx"))
    ((_, command),) = blocks("report.md", "sh")
    assert main(command.split()[1:]) == 0
    code = "\n".join(text for name in ("README.md", "python.md", "report.md") for _, text in blocks(name, "python"))
    Path("script.py").write_text(code)
    assert runpy.run_path("script.py")["examples_run"] > 0


def test_the_support_table_is_current():
    """Its last section depends on the version of onnx."""
    texts = [PAGES["ops.md"].read_text("utf-8"), support_table(load_rules())]
    written, current = (text.partition(WITHOUT_CONVERTER)[0] for text in texts)
    assert written == current, "run `python3 scripts/dev.py renew`"


def test_every_option_is_documented_and_every_documented_option_exists(capsys):
    for command in ("run", "exec", "verify", "bench", "init", "check", "explain", "ops"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
    options = set(re.findall(r"--[a-z][-a-z]+", capsys.readouterr().out)) - {"--help", "--output"}
    manual = "".join(PAGES[name].read_text("utf-8") for name in ("usage.md", "authoring.md", "onnx2tf.md"))
    assert set(re.findall(r"--[a-z][-a-z]+", manual)) == options


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", PAGES[name].read_text("utf-8")):
        text = (PAGES[name].parent / path if path else PAGES[name]).read_text("utf-8")
        headings = [re.sub(r"[^\w -]", "", line).strip() for line in text.lower().splitlines() if line[:1] == "#"]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings], (path, anchor)


@pytest.mark.parametrize("name", ["rules", "report"])
def test_every_key_of_a_schema_has_a_description(name):
    schema = json.loads((ROOT / "schemas" / f"{name}.schema.json").read_bytes())

    def is_described(node):
        target = schema
        for step in node.get("$ref", "#").split("/")[1:]:
            target = target[step]
        return "description" in node or ("$ref" in node and is_described(target))

    def bare(node):
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        own = node.get("properties", {}) if isinstance(node, dict) else {}
        return [key for key in own if not is_described(own[key])] + [key for child in children for key in bare(child)]

    assert bare(schema) == []
