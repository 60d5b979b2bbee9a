"""Closes the open sizes of a model's inputs, for a target that needs them fixed."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..errors import ModelError, UnsupportedError, flag
from ..frontend.graphs import Port
from ..ir import Graph, Tensor
from ..samples.reading import Sample

_BATCH, _LENGTH = re.compile("batch", re.I), re.compile("seq|time|len|frame|step|token|sample", re.I)


def with_fixed_sizes(ports: list[Port], target: str) -> tuple[list[Port], list[str]]:
    """Sets an open batch to 1, and refuses other open sizes. Returns the ports, and notes for the user.

    A batch is a size that is called so, or else a first axis that is not called a length.
    """
    is_open = [
        (port, axis, size) for port in ports for axis, size in enumerate(port.shape or ()) if not isinstance(size, int)
    ]
    batches = {size for _, _, size in is_open if _BATCH.search(str(size))} or {
        size
        for port, axis, size in is_open
        if axis == 0 and len(port.shape or ()) > 1 and (_is_unnamed(port, size) or not _LENGTH.search(str(size)))
    }
    batches |= {size for _, axis, size in is_open if axis == 0 and str(size) in map(str, batches)}
    flags = {flag("--shape", f"{port.name}=SIZES"): None for port in ports if port.shape is None}
    flags |= {flag("--dim", f"{size}=SIZE"): None for _, _, size in is_open if size not in batches}
    if flags:
        raise UnsupportedError(f"{target} needs fixed sizes; pin the dynamic ones with {' '.join(flags)}")
    fixed = [port._replace(shape=tuple(1 if size in batches else size for size in port.shape or ())) for port in ports]
    names = ", ".join(sorted({f"`{size}`" for size in batches}))
    return fixed, [f"the dynamic batch {names} became 1, since {target} needs fixed sizes"] if batches else []


def with_batch_explained(
    read: Callable[[Graph], Iterator[Sample]], open_ports: list[Port], note: str, signature: Graph
) -> Iterator[Sample]:
    """Reads samples, and says so if they would have fitted the model before its batch was fixed."""
    try:
        yield from read(signature)
    except ModelError as error:
        shapes = {port.name: port.shape or () for port in open_ports}
        inputs = [Tensor(x.dtype, shapes[n]) for n, x in zip(signature.input_names, signature.inputs, strict=True)]
        deque(read(replace(signature, inputs=inputs)), 0)  # raises if something else is wrong with them
        raise ModelError(f"{error}\n  {note}; to keep the samples' batch, pin it with --dim or --shape") from None


def _is_unnamed(port: Port, size: object) -> bool:
    return str(size).startswith(f"{port.name}[")
