"""Layouts, local memories, and the copies between them."""

import re

import numpy as np
import pytest
from support.models import model, noise
from support.sequences import Written, device

from convkit import ModelError, RuleError, UnsupportedError, list_program, load_rules, run_program
from convkit.cli import main
from convkit.ir import Layout, Tensor
from convkit.npu.dma.descriptors import Box, descriptors

LAYOUTS = ["NHWC", "NCHW", "NC/4HW4", "NHCW3c", "NHWC2h4w8c"]
NET = model(
    """(float[1, 5, 24, 20] x) => (y) { a = Conv<pads = [1, 1, 1, 1]>(x, w) t = Tanh(a)
       p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(t) b = Conv<pads = [1, 1, 1, 1]>(p, v) s = Add(b, p)
       y = Conv(s, u) }""",
    w=noise(12, 5, 3, 3) / 6, v=noise(12, 12, 3, 3) / 10, u=(3, 12, 1, 1),
)  # fmt: skip
X = noise(1, 5, 24, 20)
BLOCKED = "{CONV_2D: {layouts: NCHW8c}, 'TANH, MAX_POOL_2D, ADD': {layouts: [NHWC, NCHW8c]}}"
PLAIN = "{'CONV_2D, TANH, MAX_POOL_2D, ADD, TRANSPOSE, SLICE, CONCATENATION': {}}"


def written(folder, text, accepts=BLOCKED, proto=NET, x=X, **options):
    rules = device(folder, f"accepts: {accepts}\nquantize: {{implied: int8, io_type: int8}}\n{text}")
    return Written(folder, proto, rules=rules, target="acme", data={"x": x}, min_sqnr=None, **options)


def used(sequence):
    return {memory.name: memory for memory in sequence.conversion.placement.usage.memories}


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    return written(tmp_path_factory.mktemp("plain"), "", PLAIN).run_on_reals(X)


def test_a_layout_is_a_reshape_and_a_transpose():
    stored = np.arange(2 * 2 * 3 * 5 * 4).reshape(2, 2, 3, 5, 4)  # N, C / 4, H, W, 4
    image = stored.transpose(0, 2, 3, 1, 4).reshape(2, 3, 5, 8)[..., :7]
    assert Layout.named("NC/4HW4") == Layout.named("NCHW4c")
    np.testing.assert_array_equal(Layout.named("NCHW4c").positions(image.shape), image)


@pytest.mark.parametrize("seed", range(60))
def test_descriptors_copy_their_box_and_no_other_element(seed):
    random = np.random.default_rng(seed)
    sizes, order, loops = random.integers(1, [3, 7, 7, 20]), random.permutation(4), int(random.integers(1, 5))

    def box(order):
        start, rest = (random.integers(0, 6, 4) * random.integers(0, 2, 4) for _ in range(2))
        own = sizes[np.argsort(order)]
        x = Tensor("i16", tuple((start + own + rest).tolist()), layout=Layout.named(random.choice(LAYOUTS)))
        index = tuple(slice(at, at + size) for at, size in zip(start, own, strict=True))
        return Box(x, tuple(start.tolist()), tuple(order.tolist())), x.layout.positions(x.shape), index

    (source, read, cut), (target, filled, place) = box(order if seed % 2 else np.arange(4)), box(np.arange(4))
    before, after = np.arange(source.tensor.nbytes // 2, dtype=np.int16), np.full(target.tensor.nbytes // 2, -1, "i2")
    want = after[filled]
    want[place] = before[read][cut].transpose(source.order)
    max_count = None if seed % 3 else 4
    for own in descriptors(source, target, sizes.tolist(), loops, max_count):
        assert len(own.counts) == loops and max(own.counts) <= (max_count or np.inf)
        shape = (*own.counts, own.length)
        copied = np.ndarray(shape, np.uint8, before, own.source_offset, (*own.source_strides, 1))
        np.ndarray(shape, np.uint8, after, own.target_offset, (*own.target_strides, 1))[...] = copied
    np.testing.assert_array_equal(after[filled], want)


def test_a_layout_is_carried_through_pools_and_activations(tmp_path, wanted):
    sequence = written(tmp_path, "dma: {transposes: true}")
    assert " ".join(x["op"] for x in sequence.commands) == "dma CONV_2D TANH MAX_POOL_2D CONV_2D ADD CONV_2D dma"
    inner = [sequence.tensors[x["outputs"][0]] for x in sequence.commands[:-1]]
    assert {x["layout"] for x in inner} == {"NCHW8c"} and inner[1]["size"] == 24 * 20 * 16
    assert "NCHW8c" in list_program(sequence.path)
    np.testing.assert_array_equal(sequence.run_on_reals(X), wanted)


def test_a_command_that_needs_another_layout_gets_it_after_the_pool(tmp_path, wanted):
    accepts = "{CONV_2D: {layouts: {x: NHWC, result: NCHW4c}}, 'TANH, MAX_POOL_2D, ADD': {layouts: [NHWC, NCHW4c]}}"
    sequence = written(tmp_path, "dma: {transposes: true}", accepts)
    converted = [sequence.tensors[x["inputs"][0]]["shape"] for x in sequence.commands if "dma" in x]
    assert converted == [[1, 5, 24, 20], [1, 12, 10, 12], [1, 12, 10, 12], [1, 12, 10, 3]]
    np.testing.assert_array_equal(sequence.run_on_reals(X), wanted)


@pytest.mark.parametrize(
    ("text", "accepts"),
    [
        ("memories: {sram: {size: 5000, alignment: 64}}\ndma: {transposes: true}", BLOCKED),
        ("memories: {sram: {size: 5000}}\ndma: {loops: 1}", BLOCKED),
        ("memories: {sram: {size: 5000, holds: [activations, weights]}}\ndma: {transposes: true}", BLOCKED),
        ("memories: {sram: {size: 5000}, wram: {size: 800, holds: weights}}\ndma: {}", PLAIN),
        ("memories: {sram: {size: 5000}}\ndma: {}\naxis_order: NCHW", PLAIN),
    ],
)
def test_tiles_fit_the_local_memories_and_change_no_bit(tmp_path, wanted, text, accepts):
    sequence = written(tmp_path, text, accepts)
    assert sequence.conversion.tiling.chains
    assert all(memory.used <= memory.capacity for memory in used(sequence).values() if memory.capacity)
    commands = [x for x in sequence.commands if "means" in x and "reason" not in x]
    memories = {sequence.tensors[i]["memory"] for x in commands for i in x["inputs"] + x["outputs"]}
    assert "arena" not in memories and ("constants" in memories) == ("weights" not in text)
    np.testing.assert_array_equal(sequence.run_on_reals(X), wanted)


def test_what_fits_stays_in_the_local_memory(tmp_path):
    sequence = written(tmp_path, "memories: {sram: {size: 20000}}\ndma: {transposes: true}")
    assert not sequence.conversion.tiling.chains and used(sequence)["arena"].traffic == X.size + 3 * 12 * 10


@pytest.mark.parametrize("memory", ["sram: {size: %d}", "wram: {size: %d, holds: weights}", "arena: {size: %d}"])
def test_a_size_that_cannot_be_met_is_refused_with_the_least_that_can(tmp_path, memory):
    proto, x = model("(float[1, 4, 6, 6] x) => (y) { a = Conv(x, w) y = Tanh(a) }", w=(6, 4, 3, 3)), noise(1, 4, 6, 6)

    def convert(size):
        return written(tmp_path, f"memories: {{{memory % size}}}\ndma: {{transposes: true}}", BLOCKED, proto, x)

    with pytest.raises(UnsupportedError, match=r"it needs at least \d+") as refusal:
        convert(10)
    least = int(re.search(r"needs at least (\d+)", str(refusal.value))[1])
    assert used(convert(least))[memory.partition(":")[0]].used <= least


def test_too_many_constants_are_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"needs \d+ bytes of constants, and acme has 1000"):
        written(tmp_path, "memories: {constants: {size: 1000}}", PLAIN)


def test_memories_overlap_only_within_an_address_space(tmp_path):
    def convert(constants):
        rules = device(tmp_path, f"accepts: {PLAIN}\nmemories: {{arena: {{base: 0}}, constants: {constants}}}")
        proto = model("(float[1, 2, 4, 4] x) => (y) { y = Conv(x, w) }", w=(2, 2, 1, 1))
        return Written(tmp_path, proto, rules=rules, target="acme", validate=False)

    end = used(convert("{base: 0, space: flash}"))["arena"].used
    convert(f"{{base: {end}}}")
    with pytest.raises(UnsupportedError, match="the memories arena and constants of acme overlap"):
        convert(f"{{base: {end - 16}}}")


def test_a_dma_count_stays_within_its_limit(tmp_path, wanted):
    sequence = written(tmp_path, "dma: {transposes: true, max_count: 15}")
    assert max(n for x in sequence.commands if "dma" in x for n in x["dma"]["counts"]) == 15
    np.testing.assert_array_equal(sequence.run_on_reals(X), wanted)


def test_a_full_weight_memory_blames_an_op_with_weights(tmp_path):
    with pytest.raises(UnsupportedError, match="memory use peaks at the CONV_2D"):
        written(tmp_path, "memories: {sram: {size: 5000}, wram: {size: 50, holds: weights}}\ndma: {}", PLAIN)


def test_exec_runs_the_written_dmas_and_layouts(tmp_path, wanted):
    sequence = written(tmp_path, "memories: {sram: {size: 20000}}\ndma: {transposes: true}")
    load, conv = sequence.commands[:2]
    sequence.tensors[conv["inputs"][0]]["layout"] = "NCWH8c"
    sequence.save()
    assert (sequence.run_on_reals(X) != wanted).any()
    sequence.tensors[conv["inputs"][0]]["layout"] = "NCHW8c"
    load["dma"]["counts"][-1] -= 1
    sequence.save()
    assert (sequence.run_on_reals(X) != wanted).any()
    load["dma"]["target_offset"] = 10**6
    sequence.save()
    with pytest.raises(ModelError, match=r"reaches byte 1003.* which is outside it"):
        sequence.run_on_reals(X)


def test_state_and_several_partitions_pass_through_the_arena(tmp_path):
    proto = model(
        """(float[1, 4, 6, 6] x, float[1, 4, 6, 6] h) => (y, next) { a = Conv(x, w) s = Sin(a) b = Add(s, a)
           next = Add(b, h) c = Concat<axis = 1>(next, x, k) y = Slice(c, start, stop, axes) }""",
        w=noise(4, 4, 1, 1) / 4, k=(1, 3, 6, 6), start=[2], stop=[10], axes=[1],
    )  # fmt: skip
    samples, results = [{"x": noise(1, 4, 6, 6, seed=i)} for i in range(3)], []
    for text, accepts in ("", PLAIN), ("memories: {sram: {size: 700}}\ndma: {transposes: true}", BLOCKED):
        rules = device(tmp_path, f"accepts: {accepts}\nquantize: {{implied: int8}}\n{text}")
        options = {"rules": rules, "target": "acme", "data": samples, "min_sqnr": None, "state": {"h": "next"}}
        sequence = Written(tmp_path, proto, **options)
        results.append(run_program(sequence.path, samples)[-1])
        assert sequence.conversion.placement.partitions > 1
    np.testing.assert_equal(*results)


def test_the_summary_adds_up_the_declared_cycles(tmp_path, capsys):
    accepts = "{CONV_2D: {cycles: multiplications / 10}, 'TANH, ADD': {cycles: 7}, MAX_POOL_2D: {}}"
    sequence = written(tmp_path, "memories: {sram: {size: 20000}}\ndma: {transposes: true, cycles: bytes}", accepts)
    usage, moved = sequence.conversion.placement.usage, X.size + 3 * 12 * 10
    products = 24 * 20 * 12 * 45 + 12 * 10 * 12 * 108 + 12 * 10 * 3 * 12
    assert usage[1:-1] == (2, moved, products // 10 + 14 + moved, moved, ["MAX_POOL_2D"])
    (tmp_path / "net.onnx").write_bytes(NET.SerializeToString())
    np.savez(tmp_path / "x.npz", x=X)
    paths = [str(tmp_path / name) for name in ("pack", "net.onnx", "x.npz")]
    assert main(["run", *paths[:2], "--target", "acme", "--data", paths[2]]) == 0
    printed = capsys.readouterr().out
    assert f"about {usage.cycles:,}, 2,760 of them for DMA; the target has no estimate for MAX_POOL_2D" in printed
    assert re.search(r"memory  sram: \d+ of 20000 bytes", printed)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layouts: NC/32HW16\ndma: {}", "`NC/32HW16` is not a layout"),
        ("layouts: NCHW32c", "needs `dma`"),
        ("layouts: NCHW32c\ndma: {}\naxis_order: NCHW", "and so no `axis_order`"),
        ("memories: {sram: {alignment: 4}}\ndma: {}", "needs a `size` for its sram"),
        ("memories: {a: {size: 9}, b: {size: 9}}\ndma: {}", "has its activations in both a and b"),
        ("memories: {host: {size: 9}}\ndma: {}", "a memory cannot be called `host`"),
        ("memories: {arena: {base: 4100}}", "no multiple of its `alignment`, 16"),
        ("memories: {arena: {base: 0x1000}}", "write it in decimal, as 4096"),
        ("memories: {arena: {size: 6k}}", "without a unit"),
        ("dma: {cycles: byte}", "unknown name `byte`"),
    ],
)
def test_mistakes_in_the_hardware_are_named(tmp_path, text, message):
    with pytest.raises(RuleError, match=re.escape(message)):
        load_rules([device(tmp_path, f"accepts: {{RELU: {{}}}}\n{text}")])
