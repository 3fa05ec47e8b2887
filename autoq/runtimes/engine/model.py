"""An exported engine as a module that is called like the model that it came from, so that it can be scored."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoq.engine.ir.nesting import mapped
from autoq.engine.native import autoq_runtime
from autoq.engine.program.file import replace_notes
from autoq.engine.program.folder import FILE, NotExportable, opened
from autoq.errors import InputError, one_line
from autoq.runtimes.onnx.model import Outputs

_AS_IT_GENERATES = (
    ("do_sample", False),
    ("num_return_sequences", 1),
    ("use_cache", True),
    ("max_length", None),
    ("min_length", None),
)


class Notes(NamedTuple):
    """What the file says of its model besides its programs. It holds nothing of single rows."""

    outputs: Any  # the model's output, with each tensor replaced by its place among the file's outputs
    verdict: str | None
    evidence: dict[str, Any] | None
    machine: dict[str, Any]
    generation: dict[str, Any] | None = None  # what scoring and timing read of a model that generates

    def text(self) -> str:
        return json.dumps(self._asdict())


def generation_notes(model: Any) -> dict[str, Any]:
    lengths = {name: getattr(model.generation_config, name) for name in ("max_new_tokens", "max_length")}
    return lengths | {"is_encoder_decoder": bool(model.config.is_encoder_decoder)}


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
        self.why_no_generation = self._model.why_no_generation
        self.config = self.generation_config = SimpleNamespace(**self.notes.generation or {})
        self.eval()

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        try:
            named = self._model(*(x.numpy() for x in args), **{name: x.numpy() for name, x in kwargs.items()})
        except autoq_runtime.Error as error:
            raise InputError(f"{self.file} does not take this batch: {error}") from None
        tensors = list(map(torch.from_numpy, named.values()))
        return _with_attributes(mapped(self.notes.outputs, lambda place: None if place is None else tensors[place]))

    def generate(self, input_ids: Tensor, attention_mask: Tensor | None = None, **settings: Any) -> Tensor:
        """With the settings of transformers that autoq scores and times by."""
        if settings.pop("eos_token_id", True) is None:
            settings["min_new_tokens"] = settings["max_new_tokens"]
        wants_the_best_alone = settings.get("num_return_sequences") == 1
        settings = {name: value for name, value in settings.items() if (name, value) not in _AS_IT_GENERATES}
        try:
            tokens = torch.from_numpy(self._model.generate(input_ids, attention_mask, **settings))
        except (autoq_runtime.Error, TypeError) as error:
            raise InputError(f"{self.file} does not generate from this batch: {error}") from None
        return tokens[:: len(tokens) // len(input_ids)] if wants_the_best_alone else tokens

    def __enter__(self) -> "EngineModel":
        return self

    def __exit__(self, *error: object) -> None:
        self._model.close()
