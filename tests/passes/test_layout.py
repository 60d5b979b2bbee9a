"""Layout leaves only the transposes that must be there."""

import itertools
import math
import random

import numpy as np
import pytest
from support.litert import run_litert
from support.models import converted, model, noise, pack

from convkit import convert, load_rules
from convkit.builder import Builder, Workspace
from convkit.execute import execute
from convkit.ir import Tensor
from convkit.passes.layout import optimise_layout
from convkit.passes.legalize import decompose_all

RULES = load_rules()
WEIGHTS = {"w": (4, 4, 1, 1), "c": (4, 1, 1), "pads": [0, 0, 1, 2, 0, 0, 0, 1], "one": [1], "three": [3], "two": [2]}
SHAPES = {"rows": [1, 4, 30], "back": [1, 4, 5, 6], "groups": [1, 2, 2, 5, 6]}


@pytest.mark.parametrize(
    "middle",
    [
        "s = Sigmoid(a) m = Mul(s, a) b = Add(m, c)",
        "p, q = Split<axis=1, num_outputs=2>(a) t = Tanh(q) b = Concat<axis=1>(t, p)",
        "b = Pad(a, pads)",
        "b = Slice(a, one, three, two)",
        "m = ReduceMax(a, one) b = Sub(a, m)",
        "b = Softmax<axis=1>(a)",
        "r = Reshape(a, rows) s = Softmax<axis=1>(r) b = Reshape(s, back)",
        "r = Reshape(a, groups) t = Transpose<perm=[0, 2, 1, 3, 4]>(r) b = Reshape(t, back)",
    ],
)
def test_ops_between_convolutions_follow_them(middle):
    proto = model(f"(float[1, 4, 5, 6] x) => (y) {{ a = Conv(x, w) {middle} y = Conv(b, w) }}", **WEIGHTS, **SHAPES)
    own = middle.count("Transpose")
    assert converted(proto).transposes <= 2 + own
    assert convert(proto, io_layout="nhwc").transposes <= own


def test_split_hands_its_order_to_every_output():
    proto = model(
        "(float[1, 4, 5, 6] x) => (p, q, r) { a = Conv(x, w) p, q, r = Split<axis=3, num_outputs=3>(a) }", **WEIGHTS
    )
    conversion = convert(proto, io_layout="nhwc")
    assert conversion.transposes == 0
    x = noise(1, 4, 5, 6)
    plain = run_litert(converted(proto).content, [x])
    for got, want in zip(run_litert(conversion.content, [x.transpose(0, 2, 3, 1).copy()]), plain, strict=True):
        np.testing.assert_allclose(got, want.transpose(0, 2, 3, 1), atol=1e-5)


def test_an_order_passes_into_the_weights_of_a_dense_layer():
    text = "(float[1, 4, 5, 6] x) => (y) { a = Conv(x, w) f = Flatten(a) y = Gemm<transB=1>(f, d) }"
    assert convert(model(text, d=(3, 120), **WEIGHTS), io_layout="nhwc").transposes == 0


def test_moving_only_unit_axes_is_no_transpose():
    assert converted(model("(float[2, 1, 5] x) => (y) { y = Transpose<perm=[1, 0, 2]>(x) }")).transposes == 0


def test_a_barrier_gets_its_inputs_in_source_order(tmp_path):
    rules = pack(
        tmp_path,
        """
        converters:
          - op: RNN
            when: direction == 'bidirectional'
            let:
              both: BIDIRECTIONAL_SEQUENCE_RNN(X, *half(0), *half(1))
              half(i): "[W[i], R[i], B[i, :hidden_size] + B[i, hidden_size:], FILL([shape(X)[1], hidden_size], 0.0)]"
            emit:
              Y: CONCATENATION([EXPAND_DIMS(y, 1) for y in both], axis=1)
        """,
    )
    proto = model(
        "(float[2, 3, 5] x) => (y) { t = Transpose<perm=[2, 0, 1]>(x) s = Tanh(t)"
        ' y = RNN<direction="bidirectional", hidden_size=4>(s, w, r, b) }',
        w=(2, 4, 3),
        r=(2, 4, 4),
        b=(2, 8),
    )
    conversion = converted(proto, rules=rules)  # which runs it twice, so state that stayed would show
    assert (conversion.ops["BIDIRECTIONAL_SEQUENCE_RNN"], conversion.transposes) == (1, 1)


ORDERS = list(itertools.permutations(range(3)))


def random_graph(seed, workspace):
    """A graph over cubes, and for brute force each op's allowed orders and its reads as (value, view)."""
    chance = random.Random(seed)
    x = Tensor("f32", (2, 2, 2))
    builder = Builder(workspace, inputs=[x])
    tensors, ops = [x], []

    def read(value):
        view = chance.choice([ORDERS[0], chance.choice(ORDERS)])
        return (value, view), builder.call("TRANSPOSE", tensors[value], list(view))

    while len(ops) < 5:
        kind = chance.choice(["TANH", "SUB", "SUB", "SOFTMAX", "PINNED"])
        values = [len(ops), chance.randrange(len(tensors))][: 1 + (kind == "SUB")]
        reads, operands = zip(*map(read, values), strict=True)
        tensors.append(builder.call(kind, *operands))
        ops.append(({"PINNED": ORDERS[:1], "SOFTMAX": [(0, 1, 2), (1, 0, 2)]}.get(kind, ORDERS), reads))
    reads, outputs = zip(read(5), read(chance.randrange(1, 5)), strict=True)
    return builder.graph([x], outputs), [*ops, (ORDERS[:1], reads)]


def fewest_transposes(ops):
    best = math.inf
    for orders in itertools.product(*(allowed for allowed, _ in ops)):
        copies = set(enumerate([ORDERS[0], *orders]))
        stored = len(copies)
        for order, (_, reads) in zip(orders, ops, strict=True):
            copies.update((value, tuple(view[axis] for axis in order)) for value, view in reads)
        best = min(best, len(copies) - stored)
    return best


def test_small_graphs_get_the_optimum_of_all_orders(tmp_path):
    rules = load_rules(
        [pack(tmp_path, "ops: {PINNED: {traits: [unary], layout: barrier, custom: true, means: SIN(x)}}")]
    )
    missed = []
    for seed in range(200):
        workspace = Workspace(rules)
        (graph, ops), (original, _) = random_graph(seed, workspace), random_graph(seed, workspace)
        optimise_layout(graph, workspace)
        found = sum(op.kind == "TRANSPOSE" for op in graph.ops)
        missed += [seed] * (found > fewest_transposes(ops))
        for each in (graph, original):
            decompose_all(each, workspace)
        got, want = (execute(each, [noise(2, 2, 2)], rules.ops) for each in (graph, original))
        np.testing.assert_allclose(got, want, atol=1e-6)
    assert not missed


def test_reading_a_size_pins_no_order():
    proto = model(
        "(float[n, 4, h, v] x) => (y) { a = Conv(x, w) m = GlobalAveragePool(a) s = Shape(x) y = Expand(m, s) }",
        **WEIGHTS,
    )
    assert converted(proto).transposes <= 2
    assert convert(proto, io_layout="nhwc").transposes == 0
