"""What MLflow calls to serve a task's model: raw inputs in and plain answers out, or else tensors."""

import json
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


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if isinstance(value, np.ndarray | pd.Series) else value
    return list(value) if isinstance(value, list | tuple) else [value]


class Served:
    def __init__(self, tensors: serving.Served, dtypes: Mapping[str, str], task: Task) -> None:
        self.model, self._tensors, self._dtypes, self._task = tensors.model, tensors, dtypes, task
        self._lock = threading.Lock()  # a tokenizer keeps each call's padding and truncation in itself

    def _rows(self, data: Any) -> list[Row]:
        """A list of texts or of pairs; or columns, which go by the config's names for them or else by their order."""
        names: list[Any] = []
        if isinstance(data, Mapping):
            data = pd.DataFrame({name: _listed(own) for name, own in data.items()})
        elif not isinstance(data, pd.DataFrame) and any(isinstance(item, Mapping) for item in _listed(data)):
            data = pd.DataFrame(_listed(data))
        if isinstance(data, pd.DataFrame):
            names = [name for name in self._task.input_columns() if name in data]
            known = len(names) in (len(self._task.input_columns()), len(data.columns))
            data = (data[names] if known else data).to_numpy()
        items = [tuple(own for item in _listed(row) for own in _listed(item)) for row in _listed(data)]
        if {len(own) for own in items} - {1} not in (set(), {2}) or len({len(own) for own in items}) > 1:
            raise InputError(f"expected one input for each row, or a pair, as in {self._task.input_columns()}")
        if not all(isinstance(item, str | bytes) for own in items for item in own):
            raise InputError(f"expected texts or files, or else the tensors {', '.join(self._dtypes)}")
        return [Row(f"row {place}", own, None, dict.fromkeys(names, "")) for place, own in enumerate(items, 1)]

    @torch.no_grad()
    def predict(self, data: Any, params: Any = None) -> Any:
        if isinstance(data, Mapping) and self._dtypes.keys() & data.keys():
            return self._tensors.predict({name: np.asarray(own, self._dtypes.get(name)) for name, own in data.items()})
        if not (rows := self._rows(data)):
            return []
        with self._lock:
            return self._task.answer(self.model, rows)


def _load_pyfunc(data_path: str) -> Served:
    call, folder = json.loads(Path(data_path, "call.json").read_bytes()), str(Path(data_path, "model"))
    config = Config.model_validate({"model": {"huggingface": folder}} | call["task"])
    task = task_class(str(config.data.task))(config, Checkpoint(folder, None, True))
    return Served(serving._load_pyfunc(data_path), call["dtypes"], task)
