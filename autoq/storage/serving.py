"""What MLflow calls to serve a logged model. It imports nothing of MLflow."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from autoq.models.batches import named_tensors
from autoq.models.caller import call
from autoq.storage import migrations
from autoq.storage.saving import load


class Served:
    def __init__(self, model: nn.Module, positional: list[str]) -> None:
        self.model, self.positional = model, positional

    @torch.no_grad()
    def predict(self, data: Any, params: Any = None) -> np.ndarray | dict[str, np.ndarray]:
        arrays = data if isinstance(data, dict) else {self.positional[0]: data}
        inputs = {name: torch.tensor(np.asarray(array)) for name, array in arrays.items()}
        args = [inputs.pop(name) for name in self.positional]
        outputs = {name: tensor.numpy() for name, tensor in named_tensors(call(self.model, *args, **inputs)).items()}
        return outputs["output"] if list(outputs) == ["output"] else outputs


def read_call(data_path: str) -> dict[str, Any]:
    """How a logged model is called: the names and types of its tensors, and its task's settings."""
    stored = json.loads((path := Path(data_path, "call.json")).read_bytes())
    return migrations.CALL.upgraded(stored, stored.get("format_version", 1), path)


def _load_pyfunc(data_path: str) -> Served:
    folder = Path(data_path)
    # An MLflow model carries code, and loading one is already a decision to run it.
    architecture = migrations.unpickled(path.read_bytes()) if (path := folder / "architecture.pkl").exists() else None
    model = load(folder / "model", architecture, trust_code=True)
    return Served(model, read_call(data_path)["positional"])
