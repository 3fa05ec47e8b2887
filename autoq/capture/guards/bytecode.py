"""Finds what each line of a function may read and write, from its bytecode."""

import dis
import re
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from types import CodeType

from autoq.capture.guards.lines import Import, Line, Path
from autoq.capture.guards.operands import ATTRIBUTE_LOADS, ATTRIBUTE_STORES, GLOBAL_LOADS, IGNORED, Stack, variables_of

_MOST_FUNCTIONS = 4096
_FORMAT_FIELD = re.compile(r"\{\w*((?:\.\w+)+)")


@lru_cache(maxsize=_MOST_FUNCTIONS)
def lines_of(code: CodeType) -> dict[int, Line]:
    """By the number that a line has in a trace."""
    lines: dict[int, Line] = defaultdict(Line)
    placed, number = [], code.co_firstlineno
    for instruction in dis.get_instructions(code):
        if instruction.positions and instruction.positions.lineno:
            number = instruction.positions.lineno
        placed.append((instruction, lines[number]))
    _find_reads(code, placed)
    Stack(code).follow(placed)
    return dict(lines)


def _find_reads(code: CodeType, placed: list[tuple[dis.Instruction, Line]]) -> None:
    chain: list[Path] | None = None  # the list whose last path the next attribute continues
    earlier: list[dis.Instruction] = []
    for instruction, line in placed:
        if instruction.is_jump_target:  # as in `(a or b).gain`, where the attribute may be of either
            chain = None
        if instruction.opname in IGNORED:
            continue
        if instruction.opname in ATTRIBUTE_LOADS and chain is not None:
            chain[-1] = replace(chain[-1], attributes=(*chain[-1].attributes, instruction.argval))
        elif instruction.opname in GLOBAL_LOADS:
            chain = line.globals
            chain.append(Path(instruction.argval, is_global=True))
        elif instruction.opname == "CONTAINS_OP" and chain is line.globals:
            line.searched.append(line.globals.pop())
            chain = None
        else:
            chain = None
            line.cells.update(variable for variable in variables_of(instruction) if variable in code.co_freevars)
            _note(instruction, earlier, line)
        earlier.append(instruction)


def _note(instruction: dis.Instruction, earlier: list[dis.Instruction], line: Line) -> None:
    operation, name = instruction.opname, instruction.argval
    if operation in ATTRIBUTE_LOADS or operation in ATTRIBUTE_STORES or operation == "LOAD_SUPER_ATTR":
        line.names.add(name)
    elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
        line.refusal = f"it keeps state in the global {name}"
    elif operation in ("STORE_DEREF", "DELETE_DEREF") and name in line.cells:
        line.assigns_cell = True
    elif operation == "LOAD_CONST" and isinstance(name, str):  # `str.format` reads the attributes in "{0.task}"
        line.names.update(part for path in _FORMAT_FIELD.findall(name) for part in path.split(".")[1:])
    elif operation == "IMPORT_NAME":
        level, members = earlier[-2].argval, earlier[-1].argval
        line.imports.append(Import("." * level + name, members or ()))
    elif operation == "MATCH_CLASS" and (instruction.arg or earlier[-1].argval):
        line.refusal = "it matches an object's attributes against a pattern"
