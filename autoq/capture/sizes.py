"""Sizes that follow from the inputs' shapes, so that one capture serves any batch and length.

Every question about them is answered for the shapes that the capture saw, and the answer is kept as a guard.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

Terms = Mapping[tuple[str, ...], int]  # from a product of atoms, each a Python expression, to its coefficient


class Size:
    """A polynomial in the symbols `s[0]`, `s[1]` and so on, with its value in the capture. `==` compares its form."""

    __slots__ = ("hint", "source", "terms")

    def __init__(self, terms: Terms, hint: int) -> None:
        self.terms, self.hint = terms, hint
        products = ("*".join([str(count)] * (count != 1 or not atoms) + [*atoms]) for atoms, count in terms.items())
        self.source = "+".join(sorted(products))

    def __repr__(self) -> str:
        return self.source

    def __eq__(self, other: object) -> bool:
        return type(other) is Size and self.source == other.source

    def __hash__(self) -> int:
        return hash(self.source)

    def __add__(self, other: "Int") -> "Int":
        if other == 0:
            return self
        terms = Counter(self.terms)
        terms.update(_terms(other))
        return _made(terms, self.hint + hint(other))

    def __mul__(self, other: "Int") -> "Int":
        if other == 1:
            return self
        terms = Counter[tuple[str, ...]]()
        for atoms, count in self.terms.items():
            for others, times in _terms(other).items():
                terms[tuple(sorted(atoms + others))] += count * times
        return _made(terms, self.hint * hint(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Int":
        return self * -1

    def __sub__(self, other: "Int") -> "Int":
        return self + -other

    def __rsub__(self, other: int) -> "Int":
        return -self + other

    def __floordiv__(self, other: "Int") -> "Int":
        return _divided(self, other)

    def __rfloordiv__(self, other: int) -> "Int":
        return _divided(other, self)


Int: TypeAlias = int | Size


def hint(size: Int) -> int:
    return size.hint if isinstance(size, Size) else size


def symbol(number: int, value: int) -> Size:
    return Size({(f"s[{number}]",): 1}, value)


def product(sizes: Iterable[Int]) -> Int:
    return math.prod(sizes)


def _terms(size: Int) -> Terms:
    return size.terms if isinstance(size, Size) else {(): size}


def _made(terms: Terms, value: int) -> Int:
    terms = {atoms: count for atoms, count in terms.items() if count}
    return Size(terms, value) if terms.keys() - {()} else value


def _leading(size: Int) -> tuple[Counter[str], int]:
    atoms, count = max(_terms(size).items(), key=lambda term: (len(term[0]), term[0]))
    return Counter(atoms), count


def _divided(size: Int, by: Int) -> Int:
    """By long division. What does not divide exactly becomes an atom."""
    value, (below, times) = hint(size) // hint(by), _leading(by)
    whole, rest, left = Counter[tuple[str, ...]](), Counter[tuple[str, ...]](), Counter(_terms(size))
    while left := Counter({atoms: count for atoms, count in left.items() if count}):
        atoms, count = _leading(Size(left, 0))
        if count % times or not below <= atoms:
            rest[tuple(atoms.elements())] += left.pop(tuple(atoms.elements()))
            continue
        part = tuple((atoms - below).elements())
        whole[part] += count // times
        left.subtract({tuple(sorted(part + own)): count // times * n for own, n in _terms(by).items()})
    if rest.keys() == {()} and isinstance(by, int):
        whole[()] += rest[()] // by
    elif rest:
        whole[(f"(({Size(rest, 0)})//({by}))",)] += 1
    return _made(whole, value)


def symbols_in(value: Any) -> set[int]:
    return set(map(int, re.findall(r"\bs\[(\d+)\]", repr(value))))


def evaluator(value: Any) -> Callable[[list[int]], Any]:
    """For any nesting of tuples of sizes, a function of the symbols. The text is made here, from numbers alone."""
    return eval(f"lambda s: {value}", {"__builtins__": {}})


class Guards:
    """The conditions under which the answers given so far stay true."""

    def __init__(self, conditions: Iterable[str] = ()) -> None:
        self.conditions = dict.fromkeys(conditions)

    def equal(self, a: Int, b: Int) -> bool:
        same = hint(a) == hint(b)
        if a != b and isinstance(difference := a - b, Size):
            self.conditions[f"{difference}{'==' if same else '!='}0"] = None
        return same

    def at_most(self, a: Int, b: Int) -> bool:
        below = hint(a) <= hint(b)
        if isinstance(difference := b - a, Size):
            self.conditions[f"{difference}{'>=' if below else '<'}0"] = None
        return below

    def fixed(self, size: Int) -> int:
        self.equal(size, hint(size))
        return hint(size)

    def match(self, a: Iterable[Int], b: Iterable[Int]) -> bool:
        """For choosing a shortcut that is optional, where a "no" needs no guard."""
        a, b = tuple(a), tuple(b)
        return [*map(hint, a)] == [*map(hint, b)] and all(map(self.equal, a, b))
