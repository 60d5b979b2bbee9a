"""Opens and runs a model in ONNX Runtime, just as it is written."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...frontend.graphs import with_graph
from ...frontend.reader import Model, stored_tensors
from .guards import guarded, tripped_guard
from .unsigned_weights import with_unsigned_weights

_FATAL = 4  # ONNX Runtime warns of its own limits, and the errors that it logs are raised too


class NoAnswer(Exception):
    """The source cannot be run: not at all, or not on these inputs."""


class Unanswerable(NoAnswer):
    """These inputs are at fault, so no other way of running the source is worth a try."""


def open_session(model: Model, recycles: bool = False) -> Any:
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
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)


def ask(
    session: Any, names: list[str], feeds: Mapping[str, Any], meanwhile: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """Runs on a thread of its own, so that Ctrl-C can end a long run, and so that the caller can work meanwhile."""
    from onnxruntime import RunOptions

    options = RunOptions()
    options.log_severity_level = _FATAL
    with ThreadPoolExecutor(1) as pool:
        try:
            answer = pool.submit(session.run, names, dict(feeds), options)
            meanwhile()
            error = answer.exception()
        finally:
            options.terminate = True
    if error is None:
        return dict(zip(names, answer.result(), strict=True))
    if cause := tripped_guard(str(error)):
        raise Unanswerable(cause)
    is_too_large = "bad_alloc" in str(error) or "Failed to allocate memory" in str(error)
    raise NoAnswer("there is not enough memory" if is_too_large else " ".join(str(error).split()))
