"""Opens and runs a model in ONNX Runtime, just as it is written."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeAlias

from ...frontend.class_labels import is_classical
from ...frontend.graphs import with_graph
from ...frontend.reader import Model, stored_tensors
from ...ir import Array
from .guards import guarded, tripped_guard
from .unsigned_weights import with_unsigned_weights

Value: TypeAlias = Array | list[Array]  # a tensor or a sequence

_FATAL = 4  # ONNX Runtime warns of its own limits, and the errors that it logs are raised too


class Session(Protocol):
    def run(self, names: list[str], feeds: dict[str, Value], options: object, /) -> list[Array]: ...


class NoAnswer(Exception):
    """The source cannot be run: not at all, or not on these inputs."""


class Unanswerable(NoAnswer):
    """These inputs are at fault, so no other way of running the source is worth a try."""


def open_session(model: Model, recycles: bool = False) -> Session:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # The model as written is the truth, and one or two runs do not repay any preparation.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = recycles
    # These two hold on to buffers between uses.
    options.enable_mem_pattern = options.enable_mem_reuse = False
    options.log_severity_level = _FATAL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if is_classical(model):  # threads would split the sum over trees, whose rounding settles tied votes
        options.intra_op_num_threads = 1
    model = with_unsigned_weights(guarded(model))
    proto = model.proto
    if model.folder and model.own_file:
        folder = model.own_file.resolve().parent if model.own_file.is_symlink() else model.folder
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        if model.own_file.is_symlink():  # ONNX Runtime does not follow links out of the folder
            proto = with_graph(model, proto.graph).proto
            for entry in (
                x for tensor in stored_tensors(proto.graph) for x in tensor.external_data if x.key == "location"
            ):
                entry.value = str((model.folder / entry.value).resolve().relative_to(folder))
    content, providers = proto.SerializeToString(), ["CPUExecutionProvider"]
    session: Session = onnxruntime.InferenceSession(content, options, providers, enable_fallback=0)
    return session


class Run:
    """One run of a session, on a thread of its own, so that Ctrl-C can end it and the caller can work meanwhile."""

    def __init__(self, session: Session, names: list[str], feeds: Mapping[str, Value]) -> None:
        from onnxruntime import RunOptions

        self.names, self.feeds, self._options, self._thread = names, feeds, RunOptions(), ThreadPoolExecutor(1)
        self._options.log_severity_level = _FATAL
        self._answer = self._thread.submit(session.run, names, dict(feeds), self._options)

    def stop(self) -> None:
        self._options.terminate = True
        self._thread.shutdown()

    def results(self) -> dict[str, Array]:
        try:
            error = self._answer.exception()
        finally:
            self.stop()
        if error is None:
            return dict(zip(self.names, self._answer.result(), strict=True))
        if cause := tripped_guard(str(error)):
            raise Unanswerable(cause)
        is_too_large = "bad_alloc" in str(error) or "Failed to allocate memory" in str(error)
        raise NoAnswer("there is not enough memory" if is_too_large else " ".join(str(error).split()))
