"""The executor: runs graphs on numpy, with the results and the refusals of the real runtime.

To add a kernel, write a function named after the op, decorated with `@kernel`, in the file of its family:

    elementwise.py  arithmetic, activations, casts     movement.py  reshapes, slices, pads
    layers.py       convolutions, products, pools      indexing.py  gathers, scatters, sorting
    reductions.py   sums, softmax, transforms          control.py   If, While, random numbers

Kernels for quantized operands are in integer/. registry.py says what a kernel takes and how it refuses.
"""

from . import control, elementwise, indexing, layers, movement, reductions  # noqa: F401  (they fill KERNELS)
from .draws import Draws
from .layers import linear_view
from .registry import KERNELS
from .run import Watch, check_sizes, execute, prepared, run_op

__all__ = ["KERNELS", "Draws", "Watch", "check_sizes", "execute", "linear_view", "prepared", "run_op"]
