"""Writes a quantized model's programs, with the runtime that runs them, into an empty folder."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from autoq.capture.executor import stored_weights
from autoq.engine.ir.sizes import Condition, Int, Size
from autoq.engine.native.library import NotFinite
from autoq.engine.program import file, folder
from autoq.engine.program.program import Program
from autoq.errors import InputError
from autoq.quant.kernels.engine import engine, why_slower
from autoq.runtimes.engine.branches import Branches, Unexportable, reads_values
from autoq.runtimes.engine.generation import Generating, generating_of
from autoq.runtimes.engine.model import Notes
from autoq.runtimes.engine.probes import Inputs
from autoq.runtimes.engine.whole import Whole
from autoq.runtimes.tracing import Flat


class ProgramBounds(NamedTuple):
    sizes: list[str]
    reads_values: bool  # it is for one side of a branch on an input's values


class WrittenEngine(NamedTuple):
    bounds: list[ProgramBounds]
    example_shapes: list[tuple[int, ...]]  # that it takes
    probes: list[Inputs]  # made-up inputs that it takes
    gaps: dict[str, str]  # for each reason why the model takes an input and the export does not, such an input
    generation: Generating | str  # or why it does not generate


def _inputs_of(flat: Flat, batch: Any) -> Inputs:
    args, kwargs = flat.caller.inputs(batch)
    given = {f"argument {place + 1}": value for place, value in enumerate(args)} | kwargs
    expected = {*(f"argument {place + 1}" for place in range(flat.positional)), *flat.names[flat.positional :]}
    if optional := given.keys() ^ expected or {name for name, x in given.items() if not isinstance(x, Tensor)}:
        raise InputError(
            f"only some of the run's batches have a tensor for {', '.join(sorted(optional))}, "
            "and an export has no optional inputs"
        )
    return tuple(tensor.detach().contiguous() for tensor in flat.tensors(batch))


def _says_nothing(guard: Condition) -> bool:
    """As `batch >= 1` does: it holds for the least input, and its size only grows with the input's."""
    only_grows = not re.search(r"-\d+\*|//\([^)]*s", repr(guard.size))  # no negative factor, and no size divides
    return guard.relation == ">=" and only_grows and guard.holds([1] * (max(guard.size.symbols) + 1))


def _bounds(program: Program, names: Sequence[str], programs: Sequence[Program]) -> ProgramBounds:
    """An axis that has one size in all the programs is no bound of this one's."""
    sizes = []
    first_axis: dict[Int, str] = {}
    for place, (name, view) in enumerate(zip(names, program.inputs, strict=True)):
        for axis, size in enumerate(view.shape):
            text = f"{name}.shape[{axis}]"
            if isinstance(size, Size) and first_axis.setdefault(size, text) != text:
                sizes.append(f"{text} == {first_axis[size]}")
            elif isinstance(size, int) and any(other.inputs[place].shape[axis] != size for other in programs):
                sizes.append(f"{text} == {size}")
    guards = zip(program.native_calls[0].guards, file.bounds(program, names), strict=True)
    sizes += [text for guard, text in guards if not _says_nothing(guard)]
    return ProgramBounds(sizes, reads_values(program))


def _written_with(
    generating: Generating | str, write: Callable[[file.Generation | str], None], place: Path
) -> Generating | str:
    """A generation that the file cannot hold is left out, and the reason takes its place."""
    if isinstance(generating, Generating):
        try:
            write(generating.stored)
            return generating
        except folder.NotExportable as why:
            (place / folder.FILE).unlink(missing_ok=True)
            generating = f"its programs cannot be stored: {why}"
    write(generating)
    return generating


def write_engine(
    place: Path, flat: Flat, samples: Sequence[Any], batches: Iterable[Any], notes: Notes
) -> WrittenEngine:
    """Other sizes are made from one of the `samples`. Each of the `batches` gets a program, or it raises InputError."""
    if (library := engine()) is None:
        raise InputError(f"an engine cannot be exported on this machine: {why_slower()}")
    # An axis of size 1 would be taken for a fixed one.
    seed = min((_inputs_of(flat, batch) for batch in samples), key=lambda xs: sum(x.shape[1:].count(1) for x in xs))
    whole = Whole(flat, library.name)
    branches = Branches(whole, flat.names)
    try:
        branches.explore(seed)
        for batch in batches:
            branches.cover(_inputs_of(flat, batch))
        stored = [folder.Branch(branch.program, stored_weights(branch.executor)) for branch in branches.found]
        write = partial(
            folder.write_folder, place, stored, flat.names, branches.output_names, library.name, notes.text()
        )
        generating = _written_with(generating_of(whole, library), write, place)
    except (Unexportable, folder.NotExportable, NotFinite) as why:
        raise InputError(f"this model cannot be exported as an engine: {why}") from None
    programs = [branch.program for branch in branches.found]
    bounds = [_bounds(program, flat.names, programs) for program in programs]
    example = branches.probes[0] if branches.probes else seed
    return WrittenEngine(bounds, [tuple(x.shape) for x in example], branches.probes, branches.gaps, generating)
