"""Runs a .tflite file in LiteRT, the judge of what the executor and the writer should do."""

import os
from pathlib import Path

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.schema_py_generated import ModelT

from convkit.frontend.reader import Model
from convkit.samples.reading import Sample
from convkit.validate import Oracle
from convkit.validate.compare import ONE_STEP, compare

KERNEL_SETS = {
    "reference": OpResolverType.BUILTIN_REF,
    "optimized": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.AUTO,
}


def run_litert(model, inputs, kernels="xnnpack"):
    """Runs a path or the bytes of a file, with inputs and outputs in the order of its main graph."""
    source = {"model_content": model} if isinstance(model, bytes) else {"model_path": os.fspath(model)}
    if kernels == "reference":
        kernels = plainest_kernels(model if isinstance(model, bytes) else Path(model).read_bytes())
    interpreter = Interpreter(**source, num_threads=1, experimental_op_resolver_type=KERNEL_SETS[kernels])
    feeds = list(zip(interpreter.get_input_details(), inputs, strict=True))
    for details, array in feeds:
        if tuple(details["shape"]) != array.shape:
            interpreter.resize_tensor_input(details["index"], array.shape)
    interpreter.allocate_tensors()
    for details, array in feeds:
        if array.size:
            interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    # get_tensor refuses an empty result whose size was worked out at run time.
    return [
        interpreter.get_tensor(details["index"])
        if all(details["shape"])
        else np.empty(details["shape"], details["dtype"])
        for details in interpreter.get_output_details()
    ]


def plainest_kernels(content):
    """The reference kernels, unless the file has weights in blocks, which they do not take."""
    graphs = ModelT.InitFromPackedBuf(content).subgraphs
    has_blocks = any(x.quantization and x.quantization.details for graph in graphs for x in graph.tensors or ())
    return "optimized" if has_blocks else "reference"


def run_compiled(content, inputs):
    """Runs a file of fixed sizes through LiteRT's newer interface, which brings its own buffers."""
    compiled = CompiledModel.from_buffer(content)
    sources, results = compiled.create_input_buffers(0), compiled.create_output_buffers(0)
    for buffer, array in zip(sources, inputs, strict=True):
        buffer.write(np.ascontiguousarray(array))
    compiled.run_by_index(0, sources, results)
    outputs = zip(results, Interpreter(model_content=content).get_output_details(), strict=True)
    return [buffer.read(int(x["shape"].prod()), x["dtype"]).reshape(x["shape"]) for buffer, x in outputs]


def assert_litert_agrees(content, model, data):
    """Runs a converted file twice by its signature, as users do, and compares it with the ONNX model."""
    names = [output.name for output in model.graph.output]
    feeds = {name: array for name, array in data.items() if name not in names}
    want = data if set(names) <= set(data) else Oracle(Model(model)).completed(Sample(feeds, {})).expected
    is_random = any(node.op_type.startswith(("Random", "Bernoulli", "Multinomial")) for node in model.graph.node)
    for kernels in ("xnnpack", "reference"):
        interpreter = Interpreter(model_content=content, experimental_op_resolver_type=KERNEL_SETS[kernels])
        runner = interpreter.get_signature_runner()
        for _ in range(2):
            got = runner(**feeds)
            assert sorted(got) == sorted(names)
            for name in names:
                # The reference kernels clamp float arithmetic to the largest finite value.
                if is_random or (kernels == "reference" and not np.isfinite(want[name]).all()):
                    assert got[name].shape == want[name].shape
                else:
                    difference = compare(got[name], want[name], ONE_STEP)
                    assert not difference.share_outside, f"`{name}` under {kernels} on {feeds}: {difference}"
