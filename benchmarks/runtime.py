"""A converted file in LiteRT."""

import math

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType


class Runner:
    """Runs a file, at first on the inputs in the .npz beside its source model."""

    def __init__(self, file, model, is_reference=False, threads=1):
        kernels = OpResolverType.BUILTIN_REF if is_reference else OpResolverType.AUTO
        self.interpreter = Interpreter(str(file), num_threads=threads, experimental_op_resolver_type=kernels)
        self.interpreter.allocate_tensors()
        self.inputs = {}
        self.feed(dict(np.load(model.with_suffix(".npz"))))

    def feed(self, feeds):
        for slot, in_order in zip(self.interpreter.get_input_details(), feeds.values(), strict=False):
            array, shape = feeds.get(slot["name"], in_order), tuple(slot["shape"])
            array = np.moveaxis(array, 1, -1) if array.shape != shape and array.ndim > 2 else array
            if (scale := slot["quantization"][0]) and array.dtype.kind == "f":
                limits = np.iinfo(slot["dtype"])
                array = np.rint(array / scale + slot["quantization"][1]).clip(limits.min, limits.max)
            self.inputs[slot["index"]] = array.reshape(shape).astype(slot["dtype"], order="C")

    def __call__(self):
        for index, array in self.inputs.items():
            self.interpreter.set_tensor(index, array)
        self.interpreter.invoke()

    def outputs(self):
        self()
        return [self._real(slot) for slot in self.interpreter.get_output_details()]

    def _real(self, slot):
        array, (scale, zero_point) = self.interpreter.get_tensor(slot["index"]), slot["quantization"]
        return (array.astype(np.float32) - zero_point) * scale if scale else array

    def structure(self):
        """Of the main graph: its ops, the elements that go through TRANSPOSE, and the ops outside XNNPACK."""
        self()
        listed = self.interpreter._get_ops_details()  # the original ops, and one for each delegated part
        ops = [op for op in listed if op["op_name"] != "DELEGATE"]
        shapes = {tensor["index"]: tensor["shape"].tolist() for tensor in self.interpreter.get_tensor_details()}
        moved = sum(math.prod(shapes[op["inputs"][0]]) for op in ops if op["op_name"] == "TRANSPOSE")
        producers = {tensor: op for op in ops for tensor in op["outputs"]}
        delegated = set()
        for part in (op for op in listed if op["op_name"] == "DELEGATE"):
            pending, border = list(part["outputs"]), set(part["inputs"])
            while pending:
                op = None if (tensor := pending.pop()) in border else producers.get(tensor)
                if op and op["index"] not in delegated:
                    delegated.add(op["index"])
                    pending += list(op["inputs"])
        return len(ops), moved, len(ops) - len(delegated)
