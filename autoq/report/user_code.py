"""Pickles a model's architecture with the user's own code in it, and packs the modules that this code imports."""

import ast
import dis
import importlib
import importlib.util
import io
import os
import pickle
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import packages_distributions
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
from torch import nn
from torch.utils.data import DataLoader, Dataset

from autoq.models.copies import hollow
from autoq.report.credentials import blanked, known_secrets, secrets_in
from autoq.report.idle_methods import names_in, optional_methods, without_data

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ALWAYS_THERE = {"autoq", "torch", "numpy", "cloudpickle", "__main__", *sys.stdlib_module_names}


def is_installed(file: str | None) -> bool:
    return file is None or file.startswith(_LIBRARIES) or "-packages" in file


def _is_the_users(name: str, module: Any) -> bool:
    spec = getattr(module, "__dict__", {}).get("__spec__")
    if spec is None or name.partition(".")[0] in ("autoq", "__main__", "__mp_main__"):
        return False
    place = str(next(iter(spec.submodule_search_locations or [spec.origin])))
    return os.path.isabs(place) and not is_installed(place)


def _loaded_modules() -> dict[str, ModuleType]:
    """The user's."""
    return {name: module for name, module in list(sys.modules.items()) if _is_the_users(name, module)}


def _imports_of(function: FunctionType) -> Iterator[str]:
    """The modules that it may import, by their full names. `from a import b` gives both `a` and `a.b`."""
    instructions = [own for own in dis.get_instructions(function) if own.opname != "EXTENDED_ARG"]
    for level, names, statement in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if statement.opname == "IMPORT_NAME":
            relative = "." * level.argval + statement.argval
            module = importlib.util.resolve_name(relative, function.__globals__.get("__package__"))
            yield from [module, *(f"{module}.{name}" for name in names.argval or ())]


class _Pickler(cloudpickle.Pickler):
    """Notes the modules that loading will import, those that the code may import when it runs, and any secret."""

    def __init__(self, file: io.BytesIO, idle: Collection[FunctionType]) -> None:
        """The `idle` methods are pickled without their data."""
        super().__init__(file)
        self.named, self.imported_by_forward, self.secrets = set[str](), set[str](), set[str]()
        self.attributes = set[str]()  # that the other functions name
        self._idle, self._twins = idle, list[FunctionType]()  # cloudpickle knows globals by their address

    def persistent_id(self, obj: Any) -> None:
        """Unlike `reducer_override`, it is also shown texts and dictionaries."""
        self.secrets |= secrets_in(obj)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Dataset | DataLoader):
            return type(None), ()
        if isinstance(obj, MethodType):
            self.attributes.add(getattr(obj, "__name__", ""))
        if isinstance(obj, CodeType):
            self.named.update(own.argval for own in dis.get_instructions(obj) if own.opname == "IMPORT_NAME")
        elif isinstance(obj, ModuleType):
            self.named.add(obj.__name__)
        elif callable(obj) and hasattr(obj, "__name__"):
            self.named.add(vars(pickle)["whichmodule"](obj, obj.__name__))
        if isinstance(obj, FunctionType) and obj.__name__ == "forward":
            self.imported_by_forward.update(_imports_of(obj))
        reduced = super().reducer_override(obj)
        if isinstance(obj, FunctionType) and reduced is not NotImplemented:  # so it is pickled by value
            if obj in self._idle:
                self._twins.append(without_data(obj))
                return super().reducer_override(self._twins[-1])
            self.attributes.update(names_in(obj.__code__))
        return reduced


def _pickled(model: nn.Module) -> tuple[bytes, _Pickler]:
    """Each round gives their data back to the methods that the code which has its own may call."""
    idle = optional_methods(model)
    while True:
        pickler = _Pickler(stream := io.BytesIO(), idle)
        pickler.dump(model)
        called = set(pickler.attributes)
        if "getattr" in called:  # which may reach a method by a name that it works out
            called.update(*idle.values())
        needed = {method for method, names in idle.items() if (names & called) - {"__init__"}}
        if not needed:
            return stream.getvalue(), pickler
        idle = {method: names for method, names in idle.items() if method not in needed}


@dataclass(frozen=True)
class Architecture:
    pickled: bytes
    named: set[str]  # the modules that the pickle and its code name
    imported_by_forward: list[str]  # on any branch, and so perhaps not in a trial call
    files: dict[str, tuple[Path, bytes]]  # of each module of the user's that is loaded: a relative path, and content

    @classmethod
    def of(cls, model: nn.Module, secrets: Collection[str]) -> "Architecture":
        """`secrets`, and whatever else is known to be one, is overwritten in the pickle and the files."""
        taken = cloudpickle.list_registry_pickle_by_value()
        roots = {m for name, m in _loaded_modules().items() if "." not in name and name == m.__name__ not in taken}
        try:
            for module in roots:
                cloudpickle.register_pickle_by_value(module)
            pickled, pickler = _pickled(hollow(model))
        finally:
            for module in roots:
                cloudpickle.unregister_pickle_by_value(module)
        for name in pickler.imported_by_forward:
            with suppress(ImportError):  # it may be an attribute, or optional
                importlib.import_module(name)
        modules, files = _loaded_modules(), {}
        secrets = {*secrets, *pickler.secrets, *known_secrets(model, modules.values())}
        for name, module in modules.items():
            if module.__spec__ and module.__spec__.has_location and (file := Path(str(module.__file__))).is_file():
                folders = name.split(".") if hasattr(module, "__path__") else name.split(".")[:-1]
                files[name] = Path(*folders, file.name), blanked(file.read_bytes(), secrets)
        imported = sorted(pickler.imported_by_forward & modules.keys())
        return cls(blanked(pickled, secrets), pickler.named, imported, files)

    def write_modules(self, folder: Path, names: Iterable[str]) -> None:
        for path, content in (self.files[name] for name in self.files.keys() & set(names)):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)

    def distributions(self, packed: Iterable[str]) -> set[str]:
        """Those that the pickle and the packed modules import."""
        named = set(self.named)
        for path, content in (self.files[name] for name in self.files.keys() & set(packed)):
            for node in ast.walk(ast.parse(content)) if path.suffix == ".py" else ():
                if isinstance(node, ast.Import):
                    named.update(alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    named.add(str(node.module))
        tops = {name.partition(".")[0] for name in named} - {*_ALWAYS_THERE, *_loaded_modules()}
        known = packages_distributions() if tops else {}  # which takes seconds
        return {distribution for top in tops for distribution in known.get(top, ())}
