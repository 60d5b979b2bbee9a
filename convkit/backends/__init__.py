"""The back ends. Each imports its writer only when it is used, so that a run does not pay for the others."""

from collections.abc import Mapping

from ..compilation import Backend
from ..options import Options
from .commands import CommandSequenceBackend
from .litertlm import LiteRtLmBackend
from .micro import MicroHeaderBackend
from .templates import TemplateBackend
from .tflite import TFLiteBackend
from .timvx import TimVxBackend
from .vela import VelaBackend

__all__ = ["BACKENDS", "TFLiteBackend", "chosen_backends"]

# In the order in which they run, so one may read the files of those before it.
BACKENDS: tuple[type[Backend], ...] = (
    TFLiteBackend,
    LiteRtLmBackend,
    CommandSequenceBackend,
    TemplateBackend,
    TimVxBackend,
    MicroHeaderBackend,
    VelaBackend,
)


def chosen_backends(options: Options, flags: Mapping[str, object]) -> list[Backend]:
    """`flags` has the keywords of `convert` that belong to a back end."""
    return [backend for kind in BACKENDS if (backend := kind.chosen(options, flags))]
