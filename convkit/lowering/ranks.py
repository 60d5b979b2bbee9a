"""Finds the rank of an input that declares no shape, where the nodes that read it allow only one."""

from collections.abc import Iterable, Mapping
from itertools import islice

from ..builder import Workspace
from ..errors import ConvkitError, UsageError
from ..frontend.graphs import Port
from ..frontend.reader import Model
from ..ir import Dim, Size, sizes
from ..language import Rules
from .lowerer import lower

_HIGHEST_RANK = 6
_LARGEST_TRIED = 2**13  # a multiple of a size below half of this would show


def with_ranks(model: Model, ports: list[Port], rules: Rules, dims: Mapping[str, int]) -> list[Port]:
    """The inputs, with open sizes for those that have no shape. If that is not the only choice, they stay so."""
    if sum(port.shape is None for port in ports) != 1:
        return ports
    trials = (_tried(model, ports, rank, rules) for rank in range(_HIGHEST_RANK + 1))
    fitting = list(islice(filter(None, trials), 2))
    if len(fitting) != 1:
        return ports
    found = [x._replace(shape=tuple(dims.get(str(size), size) for size in x.shape or ())) for x in fitting[0]]
    (port,) = (x for x, old in zip(fitting[0], ports, strict=True) if old.shape is None)
    for name in (name for name in dims if name.startswith(f"{port.name}[") and name not in map(str, port.shape or ())):
        raise UsageError(f"no input has a size `{name}`; `{port.name}` is {list(port.shape or ())}")
    return found


def _tried(model: Model, ports: list[Port], rank: int, rules: Rules) -> list[Port] | None:
    """The inputs at that rank, if the model can be lowered with them. A size that has one possible value gets it."""
    (port,) = (port for port in ports if port.shape is None)
    names, workspace = [f"{port.name}[{axis}]" for axis in range(rank)], Workspace(rules)
    symbols = tuple(sizes.symbol(name) for name in names)
    try:
        lower(model, [x._replace(shape=symbols) if x is port else x for x in ports], workspace)
    except ConvkitError:
        return None
    # Lowering has narrowed the bounds of those symbols, so new ones are made.
    found = (_only_value(symbol, workspace.sizes.expectations) for symbol in symbols)
    shape = tuple(value or sizes.symbol(name) for name, value in zip(names, found, strict=True))
    return [x._replace(shape=shape) if x is port else x for x in ports]


def _only_value(symbol: Dim, conditions: Iterable[Size]) -> int | None:
    (atom,) = sizes.symbols_in([symbol])
    own = [condition for condition in conditions if list(sizes.symbols_in([condition])) == [atom]]
    values = (n for n in range(1, _LARGEST_TRIED) if all(sizes.evaluate(condition, {atom: n}) for condition in own))
    allowed = list(islice(values, 2))
    return allowed[0] if len(allowed) == 1 and allowed[0] < _LARGEST_TRIED // 2 else None
