"""What one line of a function may read and write."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Path:
    """A variable and a chain of attributes, such as `self.config.gain`."""

    root: str | None  # None if the chain starts at the result of something else
    is_global: bool = False
    attributes: tuple[str, ...] = ()
    is_item: bool = False  # it stands for something inside what the chain leads to

    def __str__(self) -> str:
        return ".".join((str(self.root), *self.attributes))


UNKNOWN = Path(None)
Operand = Path | str  # a str is a constant


class Import(NamedTuple):
    module: str  # with leading dots if it is relative
    names: tuple[str, ...]  # those after `from module import`


@dataclass(eq=False)
class Lookup:
    """An attribute whose name is a value, as in `getattr(holder, name)`."""

    holder: Operand
    name: Operand = UNKNOWN
    is_own: bool = False  # it is one of the holder's own, and none of its class's, as with `vars` or `setattr`


class Write(NamedTuple):
    target: Path
    is_attribute: bool  # or else an item


@dataclass
class Line:
    globals: list[Path] = field(default_factory=list)
    searched: list[Path] = field(default_factory=list)  # globals that it uses only after `in`
    names: set[str] = field(default_factory=set)  # the attributes that it uses of anything but a global's chain
    cells: set[str] = field(default_factory=set)  # the variables of its closure that it uses
    assigns_cell: bool = False
    imports: list[Import] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    refusal: str | None = None
