"""An exported engine as a module that is called like the model that it came from, so that it can be scored."""

import json
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from autoq.engine.ir.nesting import mapped
from autoq.engine.native import autoq_runtime
from autoq.engine.program.file import replace_notes
from autoq.engine.program.folder import FILE, NotExportable, opened
from autoq.errors import InputError, one_line
from autoq.runtimes.onnx.model import Outputs


class Notes(NamedTuple):
    """What the file says of its model besides its programs. It holds nothing of single rows."""

    outputs: Any  # the model's output, with each tensor replaced by its place among the file's outputs
    verdict: str | None
    evidence: dict[str, Any] | None
    machine: dict[str, Any]

    def text(self) -> str:
        return json.dumps(self._asdict())


def write_notes(folder: Path, notes: Notes) -> None:
    with (folder / FILE).open("r+b") as file:
        replace_notes(file, notes.text())


def is_engine_folder(folder: Path) -> bool:
    return (folder / FILE).is_file()


def _with_attributes(output: Any) -> Any:
    if isinstance(output, dict):
        return Outputs({key: _with_attributes(item) for key, item in output.items()})
    return tuple(map(_with_attributes, output)) if isinstance(output, list) else output


class EngineModel(nn.Module):
    """It runs the file on autoq's own libraries, and so runs no code from the folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.file = folder / FILE
        try:
            self._model = opened(folder, threads=torch.get_num_threads())
        except (autoq_runtime.Error, NotExportable) as error:
            raise InputError(f"{self.file} cannot be opened: {error}") from error
        try:
            self.notes = Notes(**json.loads(self._model.notes))
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.file} is damaged: its notes cannot be read ({one_line(error)})") from None
        self.inputs, self.outputs = self._model.inputs, self._model.outputs
        self.eval()

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        try:
            named = self._model(*(x.numpy() for x in args), **{name: x.numpy() for name, x in kwargs.items()})
        except autoq_runtime.Error as error:
            raise InputError(f"{self.file} does not take this batch: {error}") from None
        tensors = list(map(torch.from_numpy, named.values()))
        return _with_attributes(mapped(self.notes.outputs, lambda place: None if place is None else tensors[place]))

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("an exported engine has no key-value cache, so it cannot generate")

    def __enter__(self) -> "EngineModel":
        return self

    def __exit__(self, *error: object) -> None:
        self._model.close()
