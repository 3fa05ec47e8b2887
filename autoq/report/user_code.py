"""Pickles a model's architecture with the user's own code in it, and finds what else that needs to load."""

import ast
import dis
import io
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.metadata import packages_distributions
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
from torch import nn

from autoq.models.copies import hollow

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def is_installed(file: str | None) -> bool:
    return file is None or file.startswith(_LIBRARIES) or "-packages" in file


def _own_file(name: str) -> str | None:
    """Where a top-level module of the user's lies."""
    if name in ("autoq", "__main__", "__mp_main__"):
        return None
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else PathFinder.find_spec(name)
    place = str(next(iter(spec.submodule_search_locations or [spec.origin]))) if spec else ""
    return place if Path(place).is_absolute() and not is_installed(place) else None


def _imported_by(file: Path) -> Iterator[str]:
    for source in [file] if file.is_file() else file.rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_bytes())) if source.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield str(node.module)


class _Pickler(cloudpickle.Pickler):
    """Notes the modules that loading will import, and those that the code imports when it runs."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.named, self.imported = set[str](), set[str]()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            self.imported.update(own.argval for own in dis.get_instructions(obj) if own.opname == "IMPORT_NAME")
        if isinstance(obj, ModuleType):
            self.named.add(obj.__name__)
        elif callable(obj) and hasattr(obj, "__name__"):
            self.named.add(vars(pickle)["whichmodule"](obj, obj.__name__))
        return super().reducer_override(obj)


@dataclass
class Needs:
    pickled: bytes
    files: set[str] = field(default_factory=set)  # the user's modules and packages
    distributions: set[str] = field(default_factory=set)


def architecture(model: nn.Module) -> Needs:
    roots = [module for name, module in list(sys.modules.items()) if "." not in name and _own_file(name)]
    taken = cloudpickle.list_registry_pickle_by_value()
    roots = [m for m in roots if sys.modules.get(m.__name__) is m and m.__name__ not in taken]
    pickler = _Pickler(stream := io.BytesIO())
    try:
        for module in roots:
            cloudpickle.register_pickle_by_value(module)
        pickler.dump(hollow(model))
    finally:
        for module in set(roots):
            cloudpickle.unregister_pickle_by_value(module)
    needs, waiting = Needs(stream.getvalue()), list(pickler.imported)
    while waiting:
        pickler.named.add(root := waiting.pop().partition(".")[0])
        if (file := _own_file(root)) and file not in needs.files:
            needs.files.add(file)
            waiting += _imported_by(Path(file))
    known = packages_distributions()
    tops = {name.partition(".")[0] for name in pickler.named} & known.keys()
    needs.distributions = {own for top in tops - {"autoq"} if not _own_file(top) for own in known[top]}
    return needs
