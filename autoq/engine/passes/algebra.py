"""A normal form for formulas of one variable, in which the ways of writing the same formula compare equal.

A formula is a sum of terms. A term is a coefficient times powers of atoms, and an atom is the variable or a function
of another formula. Only the order of sums and products is normalized. Nothing is allowed to cancel, since
`(x + 1e8) - 1e8` is not `x` in floats, and neither is `x * x / x`.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import TypeAlias

import numpy as np

Powers: TypeAlias = frozenset[tuple[Hashable, int]]  # atoms with their exponents

_CONSTANT: Powers = frozenset()
_MOST_TERMS = 8
_LARGEST_FACTOR = 1e6  # a greater one, or its inverse, could overflow on the way and be undone by the next


class NoNormalForm(Exception):
    """Normalizing this could change its values."""


class Formula:
    def __init__(self, terms: Mapping[Powers, float]) -> None:
        if len(terms) > _MOST_TERMS:
            raise NoNormalForm
        self.terms = terms

    @classmethod
    def atom(cls, name: str, *arguments: "Formula | float") -> "Formula":
        atom = name, *(_formula(argument).key for argument in arguments)
        return cls({frozenset([(atom, 1)]): 1.0})

    @property
    def key(self) -> Hashable:
        """Equal for formulas whose coefficients round to the same float32 values."""
        with np.errstate(over="ignore"):
            return frozenset((powers, float(np.float32(value))) for powers, value in self.terms.items())

    @property
    def constant(self) -> float:
        return self.terms.get(_CONSTANT, 0.0)

    def __add__(self, other: "Formula | float") -> "Formula":
        terms = dict(self.terms)
        for powers, coefficient in _formula(other).terms.items():
            _add_term(terms, powers, coefficient)
        return Formula(terms)

    def __mul__(self, other: "Formula | float") -> "Formula":
        if not isinstance(other, Formula) and not 1 / _LARGEST_FACTOR <= abs(other) <= _LARGEST_FACTOR:
            raise NoNormalForm
        terms: dict[Powers, float] = {}
        for a_powers, a in self.terms.items():
            for b_powers, b in _formula(other).terms.items():
                _add_term(terms, _multiplied(a_powers, b_powers), a * b)
        return Formula(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Formula":
        return self * -1

    def __sub__(self, other: "Formula | float") -> "Formula":
        return self + -other

    def __rsub__(self, other: float) -> "Formula":
        return -self + other

    def __truediv__(self, other: "Formula | float") -> "Formula":
        if not other:
            raise NoNormalForm
        return self * other**-1

    def __rtruediv__(self, other: float) -> "Formula":
        return self**-1 * other

    def __pow__(self, exponent: "Formula | float") -> "Formula":
        if exponent == 0.5:
            return Formula.atom("sqrt", self)
        if exponent == -0.5:
            return Formula.atom("sqrt", self) ** -1
        if exponent == -1:
            single = self if len(self.terms) == 1 else Formula.atom("sum", self)
            ((powers, coefficient),) = single.terms.items()
            return Formula({frozenset((atom, -power) for atom, power in powers): 1 / coefficient})
        if exponent == 2:
            return self * self
        if exponent == 3:
            return self * self * self
        raise NoNormalForm


def _formula(value: Formula | float) -> Formula:
    if isinstance(value, Formula):
        return value
    return Formula({_CONSTANT: value} if value else {})


def _add_term(terms: dict[Powers, float], powers: Powers, coefficient: float) -> None:
    if terms.get(powers, 0.0) * coefficient < 0:
        raise NoNormalForm
    terms[powers] = terms.get(powers, 0.0) + coefficient


def _multiplied(a: Powers, b: Powers) -> Powers:
    exponents = Counter(dict(a))
    for atom, exponent in b:
        if exponents[atom] * exponent < 0:
            raise NoNormalForm
        exponents[atom] += exponent
    return frozenset(exponents.items())
