"""`--dim` takes the sizes that are printed, and `--shape` changes fixed ones."""

import re
import shlex
import subprocess

import pytest
from camera import network
from support.models import model, saved

from convkit import UnsupportedError, UsageError, convert
from convkit.cli import main

LONG = "p2o.a size with $paces; and a long name"


def with_odd_names():
    proto = model("(float[1, 3, ?, w] x) => (float[1, 3, ?, w] y) { y = Relu(x) }")
    proto.graph.input[0].type.tensor_type.shape.dim[3].dim_param = LONG
    return proto


def test_the_summarys_sizes_can_be_pinned(tmp_path, capsys):
    path = str(saved(with_odd_names(), tmp_path))
    assert main(["run", path]) == 0
    sizes = re.search(r"input   x: f32\[1, 3, (.*)\]", capsys.readouterr().out)[1].split(", ")
    assert sizes == ["x[2]", LONG] and main(["run", path, *(f"--dim={size}=4" for size in sizes)]) == 0
    assert "x: f32[1, 3, 4, 4]" in capsys.readouterr().out


def test_a_hint_survives_a_shell(tmp_path):
    with pytest.raises(UnsupportedError) as error:
        convert(with_odd_names(), target="micro")
    hint = str(error.value).partition(" with ")[2].replace("=SIZE", "=4")
    (tmp_path / "x2=4").touch()  # which x[2]=4 would match as a pattern
    words = subprocess.check_output(f"printf '%s\\n' {hint}", shell=True, text=True, cwd=tmp_path).splitlines()
    assert words == shlex.split(hint)
    assert main(["run", str(saved(with_odd_names(), tmp_path)), "--target", "micro", *words]) == 0


def test_the_sizes_of_an_input_without_a_shape_can_be_pinned():
    proto = model("(float[] x) => (float[] y) { y = Conv(x, w) }", w=(2, 3, 1, 1))
    assert convert(proto, dims={"x[0]": 1, "x[2]": 4, "x[3]": 5}).inputs[0].shape == (1, 3, 4, 5)
    with pytest.raises(UsageError, match="no input has a size"):
        convert(proto, dims={"x[7]": 1})


@pytest.mark.parametrize("shape", [[2, 3, 20, 24], ["n", 3, "h", "v"]])
def test_a_fixed_size_changes_where_the_graph_allows(shape):
    conversion = convert(network("maps"), shapes={"image": shape})
    assert list(map(str, conversion.outputs[0].shape)) == list(map(str, [shape[0], 5, *shape[2:]]))


@pytest.mark.parametrize(
    ("target", "shape", "cause"),
    [
        ([1, 8], [1, 2, 3, 3], "Reshape"),
        ([1, -1], [2, 2, 2, 2], r"`y` would be f32\[1, 16\]"),
        ([-1, 8], [1, 2, 4, 4], r"`y` would be f32\[4, 8\]"),
    ],
)
def test_a_size_that_the_graph_has_built_in_is_refused(target, shape, cause):
    proto = model("(float[1, 2, 2, 2] x) => (float[1, 8] y) { y = Reshape(x, target) }", target=target)
    with pytest.raises(UsageError, match=f"(?s)the model fixes `x` at .*{cause}"):
        convert(proto, shapes={"x": shape})
