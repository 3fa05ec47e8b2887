"""Packs a delivered model as an MLflow pyfunc model that carries autoq's code."""

import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import torch
from mlflow.models import ModelSignature
from mlflow.types import Schema, TensorSpec
from torch import Tensor

import autoq
from autoq.errors import one_line
from autoq.quant.batches import inputs_of, named_tensors, relative_error
from autoq.quant.copies import copy_of, own_buffers
from autoq.quant.storage.saving import load
from autoq.report import user_code
from autoq.report.files import write_json
from autoq.report.result import Result
from autoq.search.setup import Setup

_TRY_IT = """
import pickle, sys
from autoq.quant.serving import _load_pyfunc
pickle.dump(_load_pyfunc(sys.argv[1]).predict(pickle.load(sys.stdin.buffer)), open(sys.argv[2], "wb"))
"""


class NotServable(Exception):
    pass


def _schema(tensors: dict[str, Tensor], others: list[dict[str, Tensor]], named: bool) -> Any:
    """Any batch size; any length too where batches differ, or for token ids."""
    specs = []
    for name, tensor in tensors.items():
        shapes = [other[name].shape for other in others if name in other and other[name].dim() == tensor.dim()]
        free = [
            d == 0 or not tensor.is_floating_point() or any(s[d] != n for s in shapes)
            for d, n in enumerate(tensor.shape)
        ]
        shape = [-1 if varies else n for varies, n in zip(free, tensor.shape, strict=True)]
        specs.append(TensorSpec(tensor.numpy().dtype, shape, name if named else None))
    return Schema(specs)


def _named_inputs(batch: Any) -> tuple[dict[str, Any], list[str]]:
    args, kwargs = inputs_of(batch)
    positional = [f"input_{place}" for place in range(len(args))]
    return dict(zip(positional, args, strict=True)) | kwargs, positional


def _stands_alone(folder: Path) -> bool:
    """A model of a library's class may still have been changed by hand."""
    try:
        load(folder)
    except autoq.InputError:
        return False
    return True


def _check_elsewhere(packed: Path, inputs: Any, expected: dict[str, Tensor]) -> None:
    """In a new process, which has the installed packages and nothing of the user's."""
    paths = [str(packed / "code"), *(path for path in sys.path if path and user_code.is_installed(path))]
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(
            [sys.executable, "-B", "-P", "-c", _TRY_IT, packed / "data" / "autoq", "answer"],
            input=pickle.dumps(inputs),
            capture_output=True,
            cwd=scratch,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        )
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise NotServable(f"it does not run in a new process ({last[:300]})")
        found = pickle.loads(Path(scratch, "answer").read_bytes())
    arrays = found.values() if isinstance(found, dict) else [found]
    if not relative_error(list(map(torch.from_numpy, arrays)), expected) < 0.02:
        raise NotServable("in a new process it gives other answers, so it depends on something that was not packed")


@torch.no_grad()
def pack(result: Result, setup: Setup, data: Path, target: Path) -> None:
    """`data` holds the saved folder."""
    if setup.caller.forward:
        raise NotServable("it is called through forward=")
    batches = setup.workload.example, setup.splits.first, next(iter(setup.splits.calibration))
    (inputs, positional), *others = map(_named_inputs, batches)
    model = copy_of(result.model, True, own_buffers(result.model))
    outputs = [named_tensors(setup.caller(model, batch)) for batch in batches[:2]]
    if not outputs[0] or not all(isinstance(value, Tensor) for value in inputs.values()):
        raise NotServable("its inputs or outputs are not plain tensors")
    needs = user_code.Needs(b"", distributions={"transformers"} if result.runtime == "torch" else set())
    try:
        signature = ModelSignature(
            _schema(inputs, [named for named, _ in others], named=list(inputs) != ["input_0"]),
            _schema(outputs[0], outputs[1:], named=list(outputs[0]) != ["output"]),
        )
        if not _stands_alone(data / "model"):
            needs = user_code.architecture(setup.builder.untouched)
            (data / "architecture.pkl").write_bytes(needs.pickled)
    except Exception as error:  # pickling runs the model's own code
        raise NotServable(one_line(error)) from error
    write_json({"positional": positional}, data / "call.json")
    names = {"torch", "numpy", "safetensors", "cloudpickle", result.runtime, *needs.distributions}
    # MLflow asks for an input example, which would put the user's data into the model.
    with warnings.catch_warnings(action="ignore"):
        mlflow.pyfunc.save_model(
            str(target),
            loader_module="autoq.quant.serving",
            data_path=str(data),
            signature=signature,
            code_paths=[str(Path(autoq.__file__).parent), *sorted(needs.files)],
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in sorted(names)],
        )
    _check_elsewhere(target, {name: tensor.numpy() for name, tensor in inputs.items()}, outputs[0])
