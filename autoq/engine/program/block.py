"""Writes a native call as the one block of words that C runs. c/program.h describes the block."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from autoq.engine.ir.sizes import Int, Quotient, Size, Symbol
from autoq.engine.ir.views import Buffer, Scalar, Weight
from autoq.engine.native.jobs import Declarations
from autoq.engine.program.memory import bytes_of
from autoq.engine.program.native_call import NativeCall

_RELATIONS = {"==": "is_zero", "!=": "is_not_zero", ">=": "is_not_negative", "<": "is_negative"}
_LITERAL_REGION = 1
_WORD_BYTES = 8


@dataclass(frozen=True, eq=False)
class Block:
    words: np.ndarray
    weights: tuple[Weight, ...]  # whoever runs it supplies their memory, in this order
    symbol_count: int
    size_count: int
    size_numbers: Mapping[Int, int]
    regions: Mapping[Buffer | None, int]
    first_job_word: int


class _Formulas:
    """Numbers sizes, and lists the steps by which C works them out. No step is listed twice."""

    def __init__(self, symbol_count: int) -> None:
        self._first = 1 + symbol_count
        self.steps: dict[tuple[str, int, int], int] = {}
        self.numbers: dict[Int, int] = {0: 0}

    @property
    def size_count(self) -> int:
        return self._first + len(self.steps)

    def _step(self, kind: str, a: int, b: int = 0) -> int:
        return self.steps.setdefault((kind, a, b), self.size_count)

    def _combined(self, kind: str, numbers: Iterable[int]) -> int:
        return reduce(lambda a, b: self._step(kind, a, b), numbers)

    def _factor(self, factor: Symbol | Quotient) -> int:
        if isinstance(factor, Symbol):
            return 1 + factor.number
        return self._step("size_quotient", self.number(factor.dividend), self.number(factor.divisor))

    def _term(self, factors: Sequence[Symbol | Quotient], count: int) -> int:
        numbers = [self._factor(factor) for factor in factors]
        if count != 1 or not factors:
            numbers.append(self.number(count))
        return self._combined("size_product", numbers)

    def number(self, size: Int) -> int:
        if size not in self.numbers:
            if isinstance(size, Size):
                self.numbers[size] = self._combined("size_sum", [self._term(*term) for term in size.terms.items()])
            else:
                self.numbers[size] = self._step("size_constant", size)
        return self.numbers[size]

    def greatest(self, sizes: Iterable[Int]) -> int:
        return self._combined("size_maximum", dict.fromkeys(map(self.number, sizes)))


def _literal(scalar: Scalar) -> int:
    word = np.zeros(1, np.int64)
    with np.errstate(over="ignore"):
        word.view(scalar.dtype.name)[0] = scalar.value
    return int(word[0])


def block_of(
    call: NativeCall, symbol_count: int, declarations: Declarations, wanted: Sequence[Int | Buffer] = ()
) -> Block:
    """`wanted` are further sizes and weights, which the caller will read."""
    formulas = _Formulas(symbol_count)
    guards = [{"size": formulas.number(each.size), "relation": _RELATIONS[each.relation]} for each in call.guards]
    for size in wanted:
        if not isinstance(size, Buffer):
            formulas.number(size)

    buffers = dict.fromkeys([*(relocation.buffer for relocation in call.relocations), *wanted])
    weights = [buffer for buffer in buffers if isinstance(buffer, Weight)]
    literals: dict[int, int] = {}  # each one's place
    sized_regions = [*([buffer] for buffer in (*call.inputs, *call.outputs)), *call.slots]
    regions: list[Sequence[Buffer]] = [*([weight] for weight in weights), *sized_regions]
    region_of: dict[Buffer | None, int] = {None: 0}
    for number, sharing in enumerate(regions, _LITERAL_REGION + 1):
        region_of.update(dict.fromkeys(sharing, number))
    region_sizes = [formulas.greatest(map(bytes_of, sharing)) for sharing in sized_regions]

    words = call.words.copy()
    relocations = []
    for word, size, buffer in call.relocations:
        if isinstance(buffer, Scalar):
            words[word] = literals.setdefault(_literal(buffer), len(literals)) * _WORD_BYTES
            relocations += [word, 0, _LITERAL_REGION]
        elif isinstance(size, Size):
            relocations += [word, formulas.number(size), region_of[buffer]]
        else:
            words[word] = size
            relocations += [word, 0, region_of[buffer]]

    work = formulas.number(call.work)
    counts = {
        "symbols": symbol_count,
        "formulas": len(formulas.steps),
        "guards": len(guards),
        "weights": len(weights),
        "inputs": len(call.inputs),
        "outputs": len(call.outputs),
        "slots": len(call.slots),
        "literals": len(literals),
        "words": len(words),
        "relocations": len(call.relocations),
        "work": work,
    }
    head = declarations.words("Program", counts)
    for kind, a, b in formulas.steps:
        head += declarations.words("Formula", {"kind": kind, "a": a, "b": b})
    for guard in guards:
        head += declarations.words("SizeGuard", guard)
    sections = [np.array(section, np.int64) for section in (head, region_sizes, [*literals], words, relocations)]
    return Block(
        words=np.concatenate(sections),
        weights=tuple(weights),
        symbol_count=symbol_count,
        size_count=formulas.size_count,
        size_numbers=formulas.numbers,
        regions=region_of,
        first_job_word=len(head) + len(region_sizes) + len(literals),
    )
