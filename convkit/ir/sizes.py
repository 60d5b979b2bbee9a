"""Sizes: an integer, or a polynomial over symbols, floor divisions, minima and maxima.

Expressions are normalised and interned, so `==` means "provably the same". An undecided comparison is
itself a size, worth 0 or 1, and asking for its truth raises `Undecided`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias
from weakref import WeakValueDictionary

LARGEST_SIZE = 2**31 - 1
LARGEST_OPEN_SIZE = 2**30 - 1  # so that sums of two, and padded ones, are computed in 32 bits
_DEEPEST_TEXT = 4  # sizes share parts, so written out in full they may double with every layer
_MOST_CASE_SPLITS = 3
_DEEPEST_CASE_SPLIT = 4  # each doubles the work
_serials = itertools.count()
newest_symbol = -1  # lets a caller tell whether a computation made up new unknowns


class Undecided(Exception):
    """The answer depends on sizes that are known only at run time."""


@dataclass(eq=False)
class Atom:
    """A symbol, or a function of sizes that a polynomial cannot spell."""

    kind: str  # symbol, floordiv, min, max or broadcast
    arguments: tuple[Dim, ...]
    low: int
    high: int
    name: str = ""
    serial: int = field(default_factory=lambda: next(_serials))
    _texts: dict[int, str] = field(default_factory=dict, repr=False)  # by depth; atoms share their parts many times

    def __str__(self, depth: int = 0) -> str:
        if self.name or depth > _DEEPEST_TEXT:
            return self.name or "..."
        if depth not in self._texts:
            self._texts[depth] = self._text(depth)
        return self._texts[depth]

    def _text(self, depth: int) -> str:
        parts = [x.__repr__(depth + 1) if isinstance(x, Size) else str(x) for x in self.arguments]
        if self.kind != "floordiv" and len(set(parts)) == 1:  # axes that share a name
            return parts[0]
        return "(({}) // ({}))".format(*parts) if self.kind == "floordiv" else f"{self.kind}({', '.join(parts)})"


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Size:
    """A size that is not a plain integer. Make one with `symbol` and arithmetic."""

    __slots__ = ("__weakref__", "high", "low", "serial", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms, self.serial = terms, next(_serials)
        self.low, self.high = _bounds_of_terms(terms)

    @property
    def atom(self) -> Atom | None:
        """The atom that this size consists of, if it is nothing more."""
        (monomial, factor), *others = self.terms.items()
        return monomial[0] if not others and factor == 1 and len(monomial) == 1 else None

    def __add__(self, other: Dim) -> Dim:
        low, high = bounds(other)
        return _within(_from_terms(_added(self.terms, _terms(other))), self.low + low, self.high + high)

    def __mul__(self, other: Dim) -> Dim:
        terms: Terms = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            monomial = tuple(sorted(left + right, key=lambda atom: atom.serial))
            terms[monomial] = terms.get(monomial, 0) + a * b
        ends = [a * b for a in bounds(self) for b in bounds(other)]
        return _within(_from_terms(terms), min(ends), max(ends))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        atom = other.atom if isinstance(other, Size) else None
        is_share = atom and atom.kind == "floordiv" and atom.arguments[0] is self and bounds(atom.arguments[1])[0] > 0
        return _within(self + -other, 0, self.high) if is_share and self.low >= 0 else self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        rest = self - other * (self // other)
        return _within(rest, 0, other - 1) if isinstance(other, int) and other > 0 else rest

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)

    def __abs__(self) -> Dim:
        return maximum(self, -self)

    def __bool__(self) -> bool:
        if self.low > 0 or self.high < 0:
            return True
        raise Undecided(f"the answer depends on {', '.join(map(str, symbols_in([self])))}")

    def __index__(self) -> int:
        raise Undecided(f"{self} is known only at run time")

    def __repr__(self, depth: int = 0) -> str:
        def term(monomial: Monomial, factor: int) -> str:
            return "*".join([str(factor)] * (factor != 1 or not monomial) + [atom.__str__(depth) for atom in monomial])

        return " + ".join(itertools.starmap(term, self.terms.items())).replace("+ -", "- ")


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]
_sizes: WeakValueDictionary[object, Size] = WeakValueDictionary()
_atoms: WeakValueDictionary[object, Atom] = WeakValueDictionary()


def symbol(name: str = "?", low: int = 0, high: int = LARGEST_OPEN_SIZE) -> Dim:
    """A new unknown. Two symbols differ even if they share a name."""
    global newest_symbol
    newest_symbol = next(_serials)
    return any_between(low, high, name)


def any_between(low: int, high: int, name: str = "") -> Dim:
    """An unknown that only serves to work out bounds, and so does not count as new."""
    return low if low == high else from_atom(Atom("symbol", (), low, high, name))


def from_atom(atom: Atom) -> Dim:
    return _from_terms({(atom,): 1})


def bounds(size: Dim) -> tuple[int, int]:
    return (size.low, size.high) if isinstance(size, Size) else (size, size)


def assume_at_least(size: Dim, least: int) -> None:
    """Records a fact that holds in every run, and what follows from it for the symbols."""
    if not isinstance(size, Size) or not size.low < least <= size.high:
        return
    size.low = least
    (monomial, factor), *others = (term for term in size.terms.items() if term[0])
    if others or len(monomial) > 1 or factor < 0:
        return
    (atom,) = monomial
    atom.low = max(atom.low, -((size.terms.get((), 0) - least) // factor))
    _within(from_atom(atom), atom.low, atom.high)
    able = [argument for argument in atom.arguments if bounds(argument)[1] >= atom.low]
    if atom.kind == "floordiv" and isinstance(atom.arguments[1], int):
        assume_at_least(atom.arguments[0], atom.low * atom.arguments[1])
    elif atom.kind == "min" or (atom.kind == "max" and len(able) == 1):
        for argument in able:
            assume_at_least(argument, atom.low)


def assume_is_axis(size: Dim) -> None:
    """Records that a tensor with this size exists in every run."""
    assume_at_least(size, 0)
    if isinstance(size, Size) and size.low <= LARGEST_OPEN_SIZE < size.high:
        size.high = LARGEST_OPEN_SIZE
        if size.atom:
            size.atom.high = LARGEST_OPEN_SIZE


def as_count(size: Dim) -> Dim:
    """The same size, known to be a tensor's number of elements, which the runtime's kernels hold in 32 bits."""
    return _within(size, 0, LARGEST_SIZE) if isinstance(size, Size) and 0 <= size.low <= LARGEST_SIZE else size


def minimum(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    if high <= 0 or low >= 0:
        return a if high <= 0 else b
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _apply("min", _in_order([a, b]), min(a_low, b_low), min(a_high, b_high))


def maximum(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    if high <= 0 or low >= 0:
        return b if high <= 0 else a
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _apply("max", _in_order([a, b]), max(a_low, b_low), max(a_high, b_high))


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size of two axes broadcast together, given that they can be."""
    if a == b or b == 1 or (isinstance(a, int) and a != 1):
        return a
    if isinstance(b, int) or isinstance(a, int):
        return b
    return _apply("broadcast", _in_order([*_broadcast_parts(a), *_broadcast_parts(b)]), 0, LARGEST_OPEN_SIZE)


def _broadcast_parts(size: Size) -> tuple[Dim, ...]:
    return size.atom.arguments if size.atom and size.atom.kind == "broadcast" else (size,)


def is_zero_with(size: Dim, shape: Shape) -> bool:
    """Whether a tensor of this shape is sure to be empty when `size` is 0."""
    if not isinstance(size, Size):
        return size != 0 or 0 in shape
    parts = set(_broadcast_parts(size))
    atoms = (from_atom(atom) for axis in shape if len(terms := _terms(axis)) == 1 for atom in next(iter(terms)))
    if any(isinstance(factor, Size) and parts <= set(_broadcast_parts(factor)) for factor in atoms):
        return True
    common = math.gcd(*size.terms.values())
    return _exact_quotient(math.prod(shape) * common, size) is not None


def fits_32_bits(size: Dim) -> bool:
    low, high = bounds(size)
    return low >= -LARGEST_SIZE and high <= LARGEST_SIZE


def less(a: Dim, b: Dim) -> Dim:
    """1 if a < b, and 0 otherwise."""
    return minimum(maximum(b - a, 0), 1)


def equal(a: Dim, b: Dim) -> Dim:
    """1 if a == b, and 0 otherwise."""
    low, high = bounds(a - b)
    return 0 if low > 0 or high < 0 else 1 - minimum(abs(a - b), 1)


def symbols_in(sizes: Iterable[Dim]) -> list[Atom]:
    """The symbols that `sizes` mention, oldest first."""
    seen: set[Atom] = set()
    pending = list(sizes)
    while pending:
        for atom in itertools.chain.from_iterable(_terms(pending.pop())):
            if atom not in seen:
                seen.add(atom)
                pending += atom.arguments
    return sorted((atom for atom in seen if atom.kind == "symbol"), key=lambda atom: atom.serial)


def evaluate(size: Dim, known: dict[Atom, int], default: int | None = None) -> int:
    """The value of `size`. `known` gives the symbols, and collects the atoms worked out on the way."""
    if not isinstance(size, Size):
        return size
    for atom in itertools.chain.from_iterable(size.terms):
        if atom in known:
            continue
        if atom.kind != "symbol":
            known[atom] = _FUNCTIONS[atom.kind](*(evaluate(a, known, default) for a in atom.arguments))
        elif default is None:
            raise Undecided(f"{atom} has no value")
        else:
            known[atom] = default
    return sum(factor * math.prod(known[a] for a in monomial) for monomial, factor in size.terms.items())


def substituted(size: Dim, known: Mapping[Atom, int]) -> Dim:
    """The size with values for some of its symbols."""

    def value(atom: Atom) -> Dim:
        if atom.kind == "symbol":
            return known.get(atom, from_atom(atom))
        combine = {"floordiv": operator.floordiv, "min": minimum, "max": maximum, "broadcast": broadcast}[atom.kind]
        return functools.reduce(combine, [substituted(argument, known) for argument in atom.arguments])

    total = sum(factor * math.prod(map(value, monomial)) for monomial, factor in _terms(size).items())
    return _within(total, *bounds(size))


_FUNCTIONS: Mapping[str, Callable[..., int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "broadcast": lambda *sizes: max(sizes) if all(sizes) else 0,
}


def _terms(size: Dim) -> Terms:
    if isinstance(size, Size):
        return size.terms
    if isinstance(size, float):
        raise Undecided("a size known only at run time meets a fraction; make it a tensor first")
    return {(): int(size)} if size else {}


def _added(terms: Terms, others: Terms, times: int = 1) -> Terms:
    total = terms | {monomial: terms.get(monomial, 0) + times * factor for monomial, factor in others.items()}
    return {monomial: factor for monomial, factor in total.items() if factor}


def _degree_order(monomial: Monomial) -> tuple[int, list[int]]:
    return -len(monomial), [atom.serial for atom in monomial]


def _from_terms(terms: Terms) -> Dim:
    key = tuple((m, terms[m]) for m in sorted(terms, key=_degree_order) if terms[m])
    if not key or not key[0][0]:
        return terms.get((), 0)
    size = _sizes.get(key)
    if size is None:
        size = _sizes[key] = Size(dict(key))
    return size


def _within(size: Dim, low: int, high: int) -> Dim:
    """Passes on what is known of the operands and does not show in the terms, as that an axis of n - 2 exists."""
    if isinstance(size, Size):
        size.low, size.high = max(size.low, low), min(size.high, high)
    return size


def _in_order(sizes: Iterable[Dim]) -> tuple[Dim, ...]:
    return tuple(sorted(set(sizes), key=lambda size: size.serial if isinstance(size, Size) else -1))


def _apply(kind: str, arguments: tuple[Dim, ...], low: int, high: int) -> Dim:
    if low == high:
        return low
    atom = _atoms.get((kind, arguments))
    if atom is None:
        atom = _atoms[kind, arguments] = Atom(kind, arguments, low, high)
    return from_atom(atom)


def _bounds_of_terms(terms: Terms, splits: int = _DEEPEST_CASE_SPLIT) -> tuple[int, int]:
    low = high = 0
    for monomial, factor in terms.items():
        ends = [factor]
        for atom in monomial:
            ends = [end * limit for end in (min(ends), max(ends)) for limit in (atom.low, atom.high)]
        low, high = low + min(ends), high + max(ends)
    # Intervals alone cannot see that n - min(n, 5) is never negative; trying each argument can.
    choices = [m for m in terms if len(m) == 1 and m[0].kind in ("min", "max")]
    if splits and 0 < len(choices) <= _MOST_CASE_SPLITS and sum(map(bool, terms)) > 1:
        (atom,) = max(choices, key=_degree_order)  # the newest, which may hold the others
        factor = terms[atom,]
        cases = (_added({**terms, (atom,): 0}, _terms(argument), factor) for argument in atom.arguments)
        lows, highs = zip(*(_bounds_of_terms(case, splits - 1) for case in cases), strict=True)
        pick = min if (atom.kind == "min") == (factor > 0) else max
        low, high = max(low, pick(lows)), min(high, pick(highs))
    return low, high


def _floordiv(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Size):
        quotient = _exact_quotient(a, b)
        if quotient is not None:
            return quotient
        low, high = bounds(a)
        reach = max(-low, high)
        return _apply("floordiv", (a, b), 0 if low >= 0 and b.low >= 0 else -reach, reach)
    if b < 0:
        return -a // -b
    whole = _from_terms({m: f // b for m, f in _terms(a).items() if f % b == 0 or not m})
    rest = a - whole * b
    common = math.gcd(b, *(f for m, f in _terms(rest).items() if m))
    low, high = bounds(rest)
    rest = _within(_from_terms({m: f // common for m, f in _terms(rest).items()}), low // common, high // common)
    b //= common
    offset = _terms(rest).get((), 0)
    inner = rest - offset
    if isinstance(inner, Size) and inner.atom and inner.atom.kind == "floordiv":
        numerator, divisor = inner.atom.arguments
        if isinstance(divisor, int):
            return whole + (numerator + offset * divisor) // (divisor * b)
    low, high = bounds(rest)
    return whole + _apply("floordiv", (rest, b), low // b, high // b)


def _exact_quotient(a: Dim, b: Size) -> Dim | None:
    """Long division of polynomials; None if something is left over."""
    divisor, divisor_factor = next(iter(b.terms.items()))
    quotient: Dim = 0
    while a != 0:
        leading, factor = next(iter(_terms(a).items()))
        if factor % divisor_factor or any(leading.count(x) < divisor.count(x) for x in divisor):
            return None
        rest = list(leading)
        for atom in divisor:
            rest.remove(atom)
        step = _from_terms({tuple(rest): factor // divisor_factor})
        quotient, a = quotient + step, a - step * b
    return quotient
