"""What MLflow calls to serve a task's model: raw inputs in and plain answers out, or else tensors."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from autoq.config import Config
from autoq.errors import InputError
from autoq.storage import serving
from autoq.tasks.base import Row, Task, task_class
from autoq.tasks.hub import Checkpoint
from autoq.tasks.signatures import POSITIONS


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if isinstance(value, np.ndarray | pd.Series) else value
    return list(value) if isinstance(value, list | tuple) else [value]


def _columns(data: Any) -> dict[Any, list[Any]]:
    """The values of a request under their names. A list of texts or of pairs has numbers for names."""
    if not isinstance(data, Mapping | pd.DataFrame):
        data = pd.DataFrame(_listed(data))
    return {name: _listed(values) for name, values in data.items()}


class Served:
    def __init__(self, tensors: serving.Served, dtypes: Mapping[str, str], task: Task) -> None:
        self.model, self._tensors, self._dtypes, self._task = tensors.model, tensors, dtypes, task
        self._lock = threading.Lock()  # a tokenizer keeps each call's padding and truncation in itself

    def _rows(self, columns: Mapping[Any, list[Any]]) -> list[Row]:
        known = self._task.request_columns()
        names: list[Any] = [name for name in known if name in columns]
        names = names or [place for place in POSITIONS if place in columns]
        # MLflow makes one row, whose cells are lists, of a mapping from names to lists of texts.
        values = [[item for cell in columns[name] for item in _listed(cell)] for name in names]
        if not names or not all(isinstance(item, str | bytes) for column in values for item in column):
            tensors = f", or else the tensors {', '.join(self._dtypes)}" if self._dtypes else ""
            raise InputError(f"expected texts or files, in a list or in the columns {known}{tensors}")
        if len({len(column) for column in values}) > 1:
            raise InputError(f"the columns {names} differ in length")
        if len(names) not in self._task.request_widths():
            wanted = " or ".join(map(str, self._task.request_widths()))
            raise InputError(f"each row has {len(names)} inputs, but this model takes {wanted}, as in {known}")
        given = dict.fromkeys(map(str, names), "")
        return [Row(f"row {place}", inputs, None, given) for place, inputs in enumerate(zip(*values, strict=True), 1)]

    @torch.no_grad()
    def predict(self, data: Any, params: Any = None) -> Any:
        if isinstance(data, Mapping | pd.DataFrame) and not self._dtypes.keys().isdisjoint(data):
            arrays = {name: own.tolist() if isinstance(own, pd.Series) else own for name, own in data.items()}
            return self._tensors.predict(
                {name: np.asarray(own, self._dtypes.get(name)) for name, own in arrays.items()}
            )
        if not (rows := self._rows(_columns(data))):
            return []
        with self._lock:
            return self._task.answer(self.model, rows)


def _load_pyfunc(data_path: str) -> Served:
    call, folder = serving.read_call(data_path), str(Path(data_path, "model"))
    settings = call["task"]
    config = Config(model={"huggingface": folder}, data=settings["data"], latency=settings["latency"])  # type: ignore[arg-type]
    task = task_class(str(config.data.task))(config, Checkpoint(folder, None, True))
    task.conventions = settings["conventions"]
    return Served(serving._load_pyfunc(data_path), call["dtypes"], task)
