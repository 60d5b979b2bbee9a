"""Prints the time of each op of one file. It takes the arguments of timer.py.

LiteRT's Python interface has no profiler, so this calls the C interface of the library that comes with it. That is why
it runs as a script: a fault in there ends the process.
"""

import ctypes
import json
import sys
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

import ai_edge_litert
import numpy as np
from numpy.typing import NDArray

_RUNS = 5
_CPU, _WRITING = 1, 1
_BUILTIN_OP, _DELEGATED_OP = 2, 8  # kinds of event


class Layout(ctypes.Structure):
    _fields_ = (("rank", c_uint32), ("dimensions", c_int * 8), ("strides", c_uint32 * 8))


class TensorType(ctypes.Structure):
    _fields_ = (("element_type", c_int), ("layout", Layout))


class Event(ctypes.Structure):
    _fields_ = (
        ("tag", ctypes.c_char_p),
        ("kind", c_int),
        ("start", c_uint64),
        ("microseconds", c_uint64),
        ("memory", c_size_t * 6),
        ("metadata", c_uint64 * 2),
        ("source", c_int),
    )


class Profiler:
    def __init__(self, file: str, threads: int, signature: int) -> None:
        self.index = c_size_t(signature)
        self.library = ctypes.CDLL(str(next(Path(ai_edge_litert.__path__[0]).glob("libLiteRt.*"))))
        self.environment = self.handle("CreateEnvironment", 0, None)
        model, options = (
            self.handle("CreateModelFromFile", self.environment, file.encode()),
            self.handle("CreateOptions"),
        )
        self.invoke("SetOptionsHardwareAccelerators", options, _CPU)
        # The library keeps pointers to these two.
        self.settings = {
            b"runtime_options_string": b"enable_profiling = true\n",
            b"xnnpack": b"num_threads = %d\n" % threads,
        }
        self.keep = ctypes.CFUNCTYPE(None, c_void_p)(lambda payload: None)
        for name, text in self.settings.items():
            self.invoke("AddOpaqueOptions", options, self.handle("CreateOpaqueOptions", name, text, self.keep))
        self.compiled = self.handle("CreateCompiledModel", self.environment, model, options)
        self.signature = self.handle("GetModelSignature", model, self.index)

    def invoke(self, function: str, *arguments: object) -> None:
        if status := getattr(self.library, f"LiteRt{function}")(*arguments):
            sys.exit(f"LiteRt{function} fails with the status {status}")

    def handle(self, function: str, *arguments: object) -> c_void_p:
        """Calls a function whose last parameter receives a handle or a count."""
        result = c_void_p()
        self.invoke(function, *arguments, byref(result))
        return result

    def input_name(self, position: int) -> str:
        return ctypes.string_at(self.handle("GetSignatureInputName", self.signature, c_size_t(position))).decode()

    def buffer(self, side: str, position: int, layout: Layout) -> c_void_p:
        index, kind = c_size_t(position), TensorType()
        self.invoke(
            "GetRankedTensorType", self.handle(f"GetSignature{side}TensorByIndex", self.signature, index), byref(kind)
        )
        kind.layout = layout
        needs = self.handle(f"GetCompiledModel{side}BufferRequirements", self.compiled, self.index, index)
        return self.handle("CreateManagedTensorBufferFromRequirements", self.environment, byref(kind), needs)

    def inputs(self, arrays: list[NDArray[np.generic]]) -> Iterator[c_void_p]:
        for position, array in enumerate(arrays):
            layout, index = Layout(array.ndim, array.shape), c_size_t(position)
            sizes = layout.dimensions, c_size_t(array.ndim)
            self.invoke("CompiledModelResizeInputTensorNonStrict", self.compiled, self.index, index, *sizes)
            buffer, memory = self.buffer("Input", position, layout), c_void_p()
            self.invoke("LockTensorBuffer", buffer, byref(memory), _WRITING)
            ctypes.memmove(memory, array.tobytes(), array.nbytes)
            self.invoke("UnlockTensorBuffer", buffer)
            yield buffer

    def outputs(self) -> list[c_void_p]:
        layouts = (Layout * (self.handle("GetNumSignatureOutputs", self.signature).value or 0))()
        self.invoke(
            "GetCompiledModelOutputTensorLayouts", self.compiled, self.index, c_size_t(len(layouts)), layouts, True
        )
        return [self.buffer("Output", position, layout) for position, layout in enumerate(layouts)]

    def events(self, inputs: list[c_void_p], outputs: list[c_void_p]) -> list[tuple[str, bool, int]]:
        """Of one run: each op's name, whether XNNPACK runs it, and its microseconds."""
        profiler = self.handle("CompiledModelGetProfiler", self.compiled)
        buffers = [part for side in (inputs, outputs) for part in (c_size_t(len(side)), (c_void_p * len(side))(*side))]
        self.invoke("ResetProfiler", profiler)
        self.invoke("StartProfiler", profiler)
        self.invoke("RunCompiledModel", self.compiled, self.index, *buffers)
        self.invoke("StopProfiler", profiler)
        events = (Event * (self.handle("GetNumProfilerEvents", profiler).value or 0))()
        self.invoke("GetProfilerEvents", profiler, len(events), events)
        ops = (event for event in events if event.kind in (_BUILTIN_OP, _DELEGATED_OP))
        return [(op.tag.decode(errors="replace"), op.kind == _DELEGATED_OP, op.microseconds) for op in ops]


def main(file: str, inputs: str, threads: str, call: str) -> None:
    signature, arrays = json.loads(call), list(np.load(inputs).values())
    profiler = Profiler(file, int(threads), signature["index"] if signature else 0)
    if signature:
        arrays = [arrays[signature["names"].index(profiler.input_name(i))] for i in range(len(arrays))]
    buffers = list(profiler.inputs(arrays)), profiler.outputs()
    runs = [profiler.events(*buffers) for _ in range(_RUNS)]
    print(json.dumps(min(runs, key=lambda events: sum(time for *_, time in events))))


if __name__ == "__main__":
    main(*sys.argv[1:])
