"""What the operators of the rule language mean on numbers, sizes, strings and lists."""

import operator
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeAlias, TypeVar

from ...ir import Graph, Size, Tensor, Undecided, sizes

Function: TypeAlias = Callable[..., Any]  # takes the caller's Context, then the arguments as written
Key: TypeAlias = str | int | float | Tensor | None
Value: TypeAlias = "Key | Size | Graph | Function | list[Value] | dict[Key, Value]"
Result = TypeVar("Result")
Argument = TypeVar("Argument")
DEEPEST_CALL = 1000
_CALLS_PER_THREAD = 20  # each takes up to a few dozen Python frames
MOST_STEPS = 5_000_000
ELEMENTS_PER_STEP = 256  # of the work that numpy does
MOST_INTEGER_BITS = 256
_MOST_LISTED_KEYS = 20


class Refusal(Exception):
    """A rule does not apply, or cannot be carried out."""


class Invalid(Refusal):
    """The source model itself cannot run here, whatever the rules."""


class Record(dict[Key, Value]):
    """A mapping whose keys are field names, read as `axis.size`."""

    def field(self, name: str) -> Value:
        if name not in self:
            raise Refusal(f"the record has no field `{name}`; its fields are {', '.join(map(str, self))}")
        return self[name]


class Budget:
    """Bounds the work of the rules on one node, so that no pack can hang or exhaust memory."""

    def __init__(self) -> None:
        self.left, self.depth = MOST_STEPS, 0

    def renew(self) -> None:
        self.left = MOST_STEPS

    def spend(self, steps: int) -> None:
        self.left -= steps if steps > 0 else 1
        if self.left < 0:
            raise Refusal(f"the rule needs more than {MOST_STEPS:,} steps")

    def nested(self, call: Callable[[Argument], Result], argument: Argument) -> Result:
        """Makes a call inside another. Python's recursion limit is the host's, but each thread has its own depth."""
        self.depth += 1
        try:
            if self.depth % _CALLS_PER_THREAD:
                return call(argument)
            if self.depth >= DEEPEST_CALL:
                raise RecursionError
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(copy_context().run, call, argument).result()
        finally:
            self.depth -= 1


def truth(value: object) -> bool | Size:
    """True, False, or a size worth 0 or 1 if only the run can tell."""
    if type(value) is bool:
        return value
    if isinstance(value, Size):
        return decided(value if value.low == 0 and value.high == 1 else 1 - sizes.equal(value, 0))
    if isinstance(value, Tensor):
        raise Refusal("a tensor is neither true nor false; test `x is None`, or use `values(x)` or `onnx.Where`")
    return bool(value)


def decided(flag: sizes.Dim) -> bool | Size:
    return flag if isinstance(flag, Size) else bool(flag)


def negation(flag: bool | Size) -> bool | Size:
    return decided(1 - flag)


def select(flag: Size, yes: Value, no: Value) -> Value:
    """`yes if flag else no`, for a flag that only the run can tell."""
    if isinstance(yes, list) and isinstance(no, list) and len(yes) == len(no):
        return [select(flag, a, b) for a, b in zip(yes, no, strict=True)]
    if isinstance(yes, dict) and isinstance(no, dict) and yes.keys() == no.keys():
        return type(yes)({key: x if x == no[key] else select(flag, x, no[key]) for key, x in yes.items()})
    if not (isinstance(yes, int | Size) and isinstance(no, int | Size)):
        raise Undecided(f"the choice depends on {', '.join(map(str, sizes.symbols_in([flag])))}")
    chosen = no + flag * (yes - no)
    if isinstance(chosen, Size):
        lows, highs = zip(sizes.bounds(yes), sizes.bounds(no), strict=True)
        chosen.low, chosen.high = max(chosen.low, min(lows)), min(chosen.high, max(highs))
    return chosen


def every(flags: Iterable[object]) -> bool | Size:
    result: sizes.Dim = 1
    for flag in flags:
        result = sizes.minimum(result, truth(flag))
        if result == 0:
            break
    return decided(result)


def some(flags: Iterable[object]) -> bool | Size:
    return negation(every(negation(truth(flag)) for flag in flags))


def as_key(value: Value) -> Key:
    if isinstance(value, Size):
        raise Undecided(f"a key cannot be {value}, which is known only at run time")
    if not isinstance(value, Key):
        raise Refusal("a key must be text, a number or a tensor")
    return value


def look_up(mapping: dict[Key, Value], key: Value) -> Value:
    if (key := as_key(key)) not in mapping:
        keys = ", ".join(map(repr, list(mapping)[:_MOST_LISTED_KEYS])) or "none"
        more = f" and {len(mapping) - _MOST_LISTED_KEYS:,} more" if len(mapping) > _MOST_LISTED_KEYS else ""
        raise Refusal(f"there is no key {key!r}; the keys are {keys}{more}")
    return mapping[key]


def equal(budget: Budget, a: Value, b: Value) -> bool | Size:
    if type(a) is type(b) is int:
        return a == b
    if isinstance(a, list) and isinstance(b, list):
        budget.spend(len(a))
        return len(a) == len(b) and every(equal(budget, x, y) for x, y in zip(a, b, strict=True))
    if isinstance(a, dict) and isinstance(b, dict):
        budget.spend(len(a))
        return a.keys() == b.keys() and every(equal(budget, a[key], b[key]) for key in a)
    if (isinstance(a, Size) or isinstance(b, Size)) and isinstance(a, int | Size) and isinstance(b, int | Size):
        return decided(sizes.equal(a, b))
    return bool(a == b)


def walked(budget: Budget, value: Argument) -> Argument:
    """`value`, paid for in full: a list that holds one list twice is far larger to compare than it was to build."""
    if isinstance(value, list | str | dict):
        budget.spend(len(value))
        if not isinstance(value, str):
            for item in value.values() if isinstance(value, dict) else value:
                walked(budget, item)
    return value


def less(a: Any, b: Any) -> bool | Size:
    return decided(sizes.less(a, b)) if isinstance(a, Size) or isinstance(b, Size) else bool(a < b)


def at_most(a: Any, b: Any) -> bool | Size:
    return negation(less(b, a)) if isinstance(a, Size) or isinstance(b, Size) else bool(a <= b)


def contains(budget: Budget, item: Any, items: str | list[Value] | dict[Key, Value]) -> bool | Size:
    budget.spend(len(items))
    if isinstance(items, dict) and not isinstance(item, Size):
        return as_key(item) in items
    return item in items if isinstance(items, str) else some(equal(budget, item, x) for x in items)


def add(budget: Budget, a: Any, b: Any) -> Any:
    if isinstance(a, list | str):
        budget.spend(len(a) + len(b))
    elif type(a) is int:
        _check_width(a.bit_length())
    return a + b


def subtract(_: Budget, a: Any, b: Any) -> Any:
    if type(a) is int:
        _check_width(a.bit_length())
    return a - b


def multiply(budget: Budget, a: Any, b: Any) -> Any:
    if isinstance(a, list | str) or isinstance(b, list | str):
        items, times = (a, b) if isinstance(a, list | str) else (b, a)
        budget.spend(len(items) * operator.index(times))
    elif isinstance(a, Size) and isinstance(b, Size):
        budget.spend(100 * len(a.terms) * len(b.terms))
    elif isinstance(a, int) and isinstance(b, int):
        _check_width(a.bit_length() + b.bit_length())
    return a * b


def power(_: Budget, a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        _check_width((a.bit_length() - 1) * b)
    return a**b


def remainder(_: Budget, a: Any, b: Any) -> Any:
    if isinstance(a, str):
        raise Refusal("`%` does not format text")
    return a % b


def _check_width(bits: int) -> None:
    if bits > MOST_INTEGER_BITS:
        raise Refusal(f"an integer would need more than {MOST_INTEGER_BITS} bits")


OPERATORS: dict[str, Callable[[Budget, Any, Any], Value]] = {
    "+": add,
    "-": subtract,
    "*": multiply,
    "/": lambda _, a, b: a / b,
    "//": lambda _, a, b: a // b,
    "%": remainder,
    "**": power,
    "@": lambda _, a, b: a @ b,
    "&": lambda _, a, b: every([a, b]),
    "|": lambda _, a, b: some([a, b]),
    "==": equal,
    "!=": lambda budget, a, b: negation(equal(budget, a, b)),
    "<": lambda budget, a, b: less(walked(budget, a), b),
    ">": lambda budget, a, b: less(walked(budget, b), a),
    "<=": lambda budget, a, b: at_most(walked(budget, a), b),
    ">=": lambda budget, a, b: at_most(walked(budget, b), a),
    "in": contains,
    "not in": lambda budget, a, b: negation(contains(budget, a, b)),
    "is": lambda _, a, b: a is b,
    "is not": lambda _, a, b: a is not b,
}
