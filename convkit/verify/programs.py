"""Opens a program for `verify`: a .tflite on numpy or in LiteRT, or a command sequence."""

import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..backends.tflite.reader import chosen_key, signature_keys
from ..errors import ConvkitError, ExecutionError, ModelError, UsageError
from ..execute import Draws, execute
from ..ir import TYPE_NAMES, Array, Graph, Op, Quantization, Source, Tensor, sizes
from ..language import Rules
from ..passes.boundary import BYTES
from ..programs import runnable
from .matching import name_of

Results: TypeAlias = dict[Tensor, Array]
_TRY_LITERT = "to run it in LiteRT itself, pass --runtime litert"


class Program(NamedTuple):
    graph: Graph  # it has ops only if they run on numpy
    inner: list[Tensor]  # the results of its ops, in running order
    # Gives the outputs, and the inner tensors asked for. The number seeds the random ops, if they run on numpy.
    run: Callable[[list[Array], Collection[Tensor], int], Results]
    is_lossy: bool  # quantized, or stored in float16


def open_program(path: Path, runtime: str, rules: Rules, signature: str | None = None) -> Program:
    if runtime not in ("numpy", "litert"):
        raise UsageError(f"the runtime is `numpy` or `litert`, not `{runtime}`")
    if not path.is_file():
        raise ModelError(f"{path} does not exist, or is not a file")
    if path.suffix != ".json":
        return _in_litert(path, signature) if runtime == "litert" else _on_numpy(path, rules, signature)
    if runtime == "litert":
        raise UsageError("a command sequence runs only on numpy")
    return _sequence(path)


@contextmanager
def tflite_of(path: Path) -> Iterator[Path]:
    """The program itself, or a copy of the .tflite in a .litertlm bundle."""
    if path.suffix != ".litertlm" or not path.is_file():
        yield path
        return
    from ..backends.litertlm import unpacked

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield unpacked(path, Path(folder))


def decoder_programs(path: Path, runtime: str, rules: Rules) -> dict[str, Program]:
    """The signatures of a decoder with a fixed cache. There are none in any other program."""
    keys = signature_keys(path) if path.is_file() and path.suffix != ".json" else []
    own = [key for key in keys if key in ("decode", "cross_attention") or key.startswith("prefill")]
    programs = {key: open_program(path, runtime, rules, key) for key in own} if "decode" in own else {}
    return programs if programs and "input_pos" in programs["decode"].graph.input_names else {}


def _is_lossy(graph: Graph, tensors: Collection[Tensor | None]) -> bool:
    """Whether any tensor is quantized or float16. Float16 at the boundary only follows a source that has it."""
    follows_source = any(x.dtype == "f16" for x in (*graph.inputs, *graph.outputs))
    return any(x and (_is_rounded(x) or (x.dtype == "f16" and not follows_source)) for x in tensors)


def _is_rounded(x: Tensor) -> bool:
    """Pixels have a scale of 1, and lose nothing by it."""
    return x.quantization is not None and (x.quantization.scale.size > 1 or x.qparams != BYTES)


def _on_numpy(path: Path, rules: Rules, signature: str | None) -> Program:
    try:
        graph = runnable(path, rules, signature)
    except UsageError:
        raise
    except ConvkitError as error:
        raise ModelError(f"{error}\n  {_TRY_LITERT}") from None
    draws = Draws(graph, rules.ops)

    def run(inputs: list[Array], wanted: Collection[Tensor], seed: int) -> Results:
        results: Results = {}

        def keep(op: Op, arrays: list[Array]) -> list[Array]:
            arrays = draws.of(op, arrays, seed)
            results.update((x, array) for x, array in zip(op.outputs, arrays, strict=True) if x in wanted)
            return arrays

        try:
            outputs = execute(graph, inputs, rules.ops, keep)
        except ExecutionError as error:
            raise ExecutionError(f"{path} does not run on numpy: {error}\n  {_TRY_LITERT}") from None
        return results | dict(zip(graph.outputs, outputs, strict=True))

    inner = [x for op in graph.ops for x in op.outputs]
    return Program(graph, inner, run, _is_lossy(graph, [x for op in graph.all_ops() for x in op.inputs]))


def _sequence(path: Path) -> Program:
    from ..backends.commands.machine import Machine
    from ..backends.commands.reader import read_sequence

    sequence = read_sequence(path)
    inputs, outputs = sequence.inputs, sequence.outputs

    def run(arrays: list[Array], wanted: Collection[Tensor], seed: int) -> Results:
        results = Machine(sequence).run(dict(zip(inputs, arrays, strict=True)))
        return {x: results[name] for name, x in outputs.items()}

    graph = Graph.between(inputs, outputs)
    return Program(graph, [], run, _is_lossy(graph, sequence.roles))


def _in_litert(path: Path, key: str | None) -> Program:
    """Loads a file in LiteRT alone, which also works for files that convkit cannot read."""
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError:
        raise ConvkitError("--runtime litert needs LiteRT: pip install ai-edge-litert") from None
    keys = signature_keys(path)
    key = chosen_key(path, keys, key)
    try:
        interpreter = Interpreter(model_path=str(path))
        tensors = {details["index"]: _tensor(details) for details in interpreter.get_tensor_details()}
        ends = [
            [x["index"] for x in side] for side in (interpreter.get_input_details(), interpreter.get_output_details())
        ]
        signatures = interpreter._get_full_signature_list()  # the public way to these indices allocates the tensors
        others = (interpreter.get_tensor_details(i) for i in range(1, interpreter.num_subgraphs()))
        everything = [*tensors.values(), *(_tensor(details) for part in others for details in part)]
        written = [int(index) for op in interpreter._get_ops_details() for index in op["outputs"]]
        if len(keys) > 1:
            return _signature_in_litert(path, interpreter.get_signature_runner(key), everything)
    except (ValueError, RuntimeError) as error:
        raise ModelError(f"LiteRT cannot load {path}: {error}") from None
    signature: dict[str, dict[str, int]] = signatures.get(key, {})
    names = []
    for side, indices in zip(("inputs", "outputs"), ends, strict=True):
        named = {index: name for name, index in signature.get(side, {}).items()}
        names.append([named.get(index) or name_of(tensors[index]) for index in indices])
    graph = Graph([tensors[i] for i in ends[0]], [tensors[i] for i in ends[1]], [], *names)

    def run(inputs: list[Array], wanted: Collection[Tensor], seed: int) -> Results:
        try:
            with warnings.catch_warnings(action="ignore"):  # that keeping all tensors takes memory
                runner = Interpreter(model_path=str(path), experimental_preserve_all_tensors=bool(wanted))
            for index, array in zip(ends[0], inputs, strict=True):
                runner.resize_tensor_input(index, array.shape)
            runner.allocate_tensors()
            for index, array in zip(ends[0], inputs, strict=True):
                if array.size:
                    runner.set_tensor(index, array)
            runner.invoke()
            found = {tensors.get(details["index"]): details for details in runner.get_tensor_details()}
            return {
                x: runner.get_tensor(found[x]["index"]) if all(found[x]["shape"]) else np.empty(found[x]["shape"])
                for x in (*graph.outputs, *wanted)
            }
        except (ValueError, RuntimeError) as error:
            raise ExecutionError(f"{path} does not run in LiteRT: {error}") from None

    return Program(graph, [tensors[i] for i in written if i in tensors], run, _is_lossy(graph, everything))


def _signature_in_litert(path: Path, runner: Any, everything: Collection[Tensor]) -> Program:
    """One of several signatures. LiteRT shows only its inputs and outputs."""
    sides = runner.get_input_details(), runner.get_output_details()
    graph = Graph.between(*({name: _tensor(details) for name, details in side.items()} for side in sides))

    def run(inputs: list[Array], wanted: Collection[Tensor], seed: int) -> Results:
        try:
            outputs = runner(**dict(zip(graph.input_names, inputs, strict=True)))
        except (ValueError, RuntimeError) as error:
            raise ExecutionError(f"{path} does not run in LiteRT: {error}") from None
        return {x: outputs[name] for name, x in graph.named_outputs.items()}

    return Program(graph, [], run, _is_lossy(graph, everything))


def _tensor(details: dict[str, Any]) -> Tensor:
    shape = tuple(sizes.symbol() if size < 0 else int(size) for size in details["shape_signature"])
    tensor = Tensor(TYPE_NAMES.get(np.dtype(details["dtype"]), "?"), shape, source=Source(details["name"]))
    if (parameters := details["quantization_parameters"])["scales"].size:
        tensor.quantization = Quantization(parameters["scales"], parameters["zero_points"])
    return tensor
