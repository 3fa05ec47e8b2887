"""Sizes that follow from the inputs' shapes, so that one capture serves any batch and length.

A size is a polynomial whose factors are symbols and floored quotients. Its hint is its value in the captured call.
Every question about sizes is answered for the hints, and the answer is kept as a guard.
"""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeAlias

_CACHED = 1 << 14  # a model's layers repeat the same few sizes


@dataclass(frozen=True)
class Symbol:
    number: int
    hint: int

    def __repr__(self) -> str:
        return f"s{self.number}"


@dataclass(frozen=True)
class Quotient:
    dividend: "Int"
    divisor: "Int"

    @property
    def hint(self) -> int:
        return hint(self.dividend) // hint(self.divisor)

    def __repr__(self) -> str:
        return f"(({self.dividend})//({self.divisor}))"


Factors: TypeAlias = tuple[Symbol | Quotient, ...]
Terms: TypeAlias = Mapping[Factors, int]  # the coefficient of each product


class Size:
    """A size that is not a constant. `==` compares forms, and `Guards.equal` values."""

    __slots__ = ("_hash", "_text", "degree", "hint", "symbols", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0]), reverse=True))
        self.hint: int = sum(count * math.prod(f.hint for f in factors) for factors, count in terms.items())
        self.degree = max(map(len, terms))
        self.symbols: frozenset[int] = frozenset().union(*(_symbols_of(f) for factors in terms for f in factors))
        self._text = "+".join(_term_text(*term) for term in self.terms.items()).replace("+-", "-")
        self._hash = hash(frozenset(terms.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.terms,)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Size and self._hash == other._hash and self.terms == other.terms)

    def __add__(self, other: "Int") -> "Int":
        return _sum(self, other)

    def __mul__(self, other: "Int") -> "Int":
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Int":
        return self * -1

    def __sub__(self, other: "Int") -> "Int":
        return self + -other

    def __rsub__(self, other: int) -> "Int":
        return -self + other

    def __floordiv__(self, other: "Int") -> "Int":
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> "Int":
        return _quotient(other, self)


Int: TypeAlias = int | Size


def symbol(number: int, hint: int) -> Size:
    return Size({(Symbol(number, hint),): 1})


def hint(size: Int) -> int:
    return size.hint if isinstance(size, Size) else size


def product(sizes: Iterable[Int]) -> Int:
    return math.prod(sizes)


def symbols_in(sizes: Iterable[Int]) -> frozenset[int]:
    """The numbers of the symbols that these sizes depend on."""
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Size)))


def _symbols_of(factor: Symbol | Quotient) -> frozenset[int]:
    if isinstance(factor, Symbol):
        return frozenset([factor.number])
    return symbols_in([factor.dividend, factor.divisor])


def _rank(factors: Factors) -> tuple[int, str]:
    """Orders terms, with the highest degree greatest."""
    return len(factors), repr(factors)


def _term_text(factors: Factors, count: int) -> str:
    names = [repr(factor) for factor in factors]
    return "*".join(names if names and count == 1 else [str(count), *names])


def _joined(factors: Iterable[Symbol | Quotient]) -> Factors:
    return tuple(sorted(factors, key=repr))


def _terms(size: Int) -> Terms:
    return size.terms if isinstance(size, Size) else {(): size}


def from_terms(terms: Terms) -> Int:
    terms = {factors: count for factors, count in terms.items() if count}
    return Size(terms) if any(terms) else terms.get((), 0)


@lru_cache(_CACHED, typed=True)
def _sum(a: Int, b: Int) -> Int:
    terms = Counter(_terms(a))
    terms.update(_terms(b))
    return from_terms(terms)


@lru_cache(_CACHED, typed=True)
def _product(a: Int, b: Int) -> Int:
    terms = Counter[Factors]()
    for a_factors, a_count in _terms(a).items():
        for b_factors, b_count in _terms(b).items():
            terms[_joined(a_factors + b_factors)] += a_count * b_count
    return from_terms(terms)


@lru_cache(_CACHED, typed=True)
def _quotient(dividend: Int, divisor: Int) -> Int:
    """By long division. The remainder over the divisor becomes one more factor."""
    leading_factors, leading_count = next(iter(_terms(divisor).items()))
    whole: Int = 0
    remainder: Int = 0
    left = dividend
    while left != 0:
        factors, count = next(iter(_terms(left).items()))
        if count % leading_count == 0 and Counter(leading_factors) <= Counter(factors):
            others = Counter(factors) - Counter(leading_factors)
            part = from_terms({_joined(others.elements()): count // leading_count})
            whole += part
            left -= part * divisor
        else:
            term = from_terms({factors: count})
            remainder += term
            left -= term
    if remainder == 0:
        return whole
    if isinstance(remainder, int) and isinstance(divisor, int):
        return whole + remainder // divisor
    return whole + Size({(Quotient(remainder, divisor),): 1})


_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge, "<": operator.lt}


@dataclass(frozen=True)
class Condition:
    """A size compared with zero."""

    size: Size
    relation: Literal["==", "!=", ">=", "<"]

    def __repr__(self) -> str:
        return f"{self.size} {self.relation} 0"

    def holds(self, symbols: Sequence[int]) -> bool:
        return _RELATIONS[self.relation](evaluator(self.size)(symbols), 0)


def evaluator(sizes: Any) -> Callable[[Sequence[int]], Any]:
    """For any nesting of tuples of sizes and conditions, a quick function from the symbols' values to theirs."""
    return _compiled(repr(sizes))


@lru_cache(_CACHED)
def _compiled(text: str) -> Callable[[Sequence[int]], Any]:
    expression = re.sub(r"s(\d+)", r"s[\1]", text)  # it holds only the numbers, symbols and operators printed above
    return eval(f"lambda s: {expression}", {"__builtins__": {}})


class Guards:
    """The conditions under which the answers given so far stay true."""

    def __init__(self, conditions: Iterable[Condition] = ()) -> None:
        self.conditions = dict.fromkeys(conditions)

    def equal(self, a: Int, b: Int) -> bool:
        same = hint(a) == hint(b)
        if a != b and isinstance(difference := a - b, Size):
            self.conditions[Condition(difference, "==" if same else "!=")] = None
        return same

    def at_most(self, a: Int, b: Int) -> bool:
        within = hint(a) <= hint(b)
        if isinstance(difference := b - a, Size):
            self.conditions[Condition(difference, ">=" if within else "<")] = None
        return within

    def fixed(self, size: Int) -> int:
        """Its hint, which later calls must then have too."""
        self.equal(size, hint(size))
        return hint(size)

    def match(self, a: Sequence[Int], b: Sequence[Int]) -> bool:
        """Whether two shapes are equal. It is for choosing an optional shortcut, so a "no" needs no guard."""
        return [*map(hint, a)] == [*map(hint, b)] and all(map(self.equal, a, b))
