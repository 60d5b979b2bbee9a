"""A long expression is a program in a string. Its steps belong in `let`, under names."""

import pytest
import yaml

from convkit.language.paths import BUILTIN

LONGEST_EXPRESSION = 200
FILES = sorted(file.relative_to(BUILTIN).as_posix() for file in BUILTIN.rglob("*.yaml"))


def scalars(node):
    """Every scalar under a YAML node, except for prose and the data of examples."""
    if isinstance(node, yaml.ScalarNode):
        yield node
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from scalars(item)
    else:
        for key, value in node.value:
            if key.value not in ("about", "examples"):
                yield from scalars(value)


def too_long(text):
    """The length of each expression that is too long, by its line."""
    lengths = [(node.start_mark.line + 1, len(" ".join(node.value.split()))) for node in scalars(yaml.compose(text))]
    return {line: length for line, length in lengths if length > LONGEST_EXPRESSION}


@pytest.mark.parametrize("file", FILES)
def test_no_expression_is_too_long(file):
    assert too_long((BUILTIN / file).read_text("utf-8")) == {}


def test_an_expression_counts_whole_however_many_lines_it_takes():
    assert too_long("macros:\n  f(x): |\n" + "    x +\n" * 50 + "    x\n") == {2: 201}
