"""Packs a delivered model as an MLflow pyfunc model that carries autoq's code."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import torch
from mlflow.models import ModelSignature
from mlflow.types import Schema, TensorSpec
from torch import Tensor

import autoq
from autoq.errors import one_line
from autoq.models.arguments import arguments_of
from autoq.models.batches import named_tensors, parts_of, relative_error
from autoq.models.caller import Caller
from autoq.models.copies import copy_of, own_buffers
from autoq.quant.builder import record_of
from autoq.report.files import write_json
from autoq.report.result import Result
from autoq.report.user_code import Architecture, is_installed
from autoq.search.setup import Setup
from autoq.storage import migrations
from autoq.storage.saving import load

_TRY_IT = """
import importlib, pickle, sys
data, loader, inputs, modules = pickle.load(sys.stdin.buffer)
served = importlib.import_module(loader)._load_pyfunc(data)
outputs = served.predict(inputs) if inputs else None
for name in modules:
    importlib.import_module(name)
with open("answer", "wb") as file:
    pickle.dump((outputs, list(sys.modules)), file)
"""
_AUTOQ = Path(autoq.__file__).parent
_FOR_TASKS = ("transformers", "pandas", "pydantic", "scipy", "scikit-learn", "pillow", "soundfile", "seqeval")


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


def _named_inputs(caller: Caller, batch: Any) -> tuple[dict[str, Any], list[str]]:
    args, kwargs = caller.inputs(batch)
    positional = [f"input_{place}" for place in range(len(args))]
    return dict(zip(positional, args, strict=True)) | kwargs, positional


def _is_installed(name: str) -> bool:
    try:
        return bool(version(name))
    except PackageNotFoundError:
        return False


def _stands_alone(folder: Path, source: Mapping[str, Any]) -> bool:
    """A model of a library's class may still have been changed by hand. A factory's file would not travel."""
    try:
        load(folder, trust_code="factory" not in source)
    except autoq.InputError:
        return False
    return True


def _check_elsewhere(
    data: Path, loader: str, inputs: Any, expected: dict[str, Tensor], architecture: Architecture | None
) -> list[str]:
    """Serves it in a new process, with the user's modules but no other file of theirs. Returns what it imported."""
    with tempfile.TemporaryDirectory() as scratch:
        code = Path(scratch, "code")
        shutil.copytree(_AUTOQ, code / "autoq")
        if architecture:
            architecture.write_modules(code, architecture.files)
        paths = [str(code), *(path for path in sys.path if path and is_installed(path))]
        done = subprocess.run(
            [sys.executable, "-B", "-P", "-c", _TRY_IT],
            input=pickle.dumps(
                (str(data.resolve()), loader, inputs, architecture.imported_by_forward if architecture else [])
            ),
            capture_output=True,
            cwd=scratch,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        )
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise NotServable(f"it does not run in a new process ({last[:300]})")
        found, imported = pickle.loads(Path(scratch, "answer").read_bytes())
    arrays = found.values() if isinstance(found, dict) else [found]
    if inputs and not relative_error(list(map(torch.from_numpy, arrays)), expected) < 0.02:
        raise NotServable("in a new process it gives other answers, so it depends on something that was not packed")
    return imported


def _task_signature(task: Mapping[str, Any], tensors: Sequence[str]) -> ModelSignature:
    """Every column is optional, since a request holds either raw inputs or the model's own tensors."""
    inputs = [*task["signature"]["inputs"], *({"type": "any", "name": name, "required": False} for name in tensors)]
    return ModelSignature(*(Schema.from_json(json.dumps(own)) for own in (inputs, task["signature"]["outputs"])))


@torch.no_grad()
def pack(result: Result, setup: Setup, data: Path, target: Path) -> None:
    """`data` holds the saved folder."""
    if setup.caller.forward:
        raise NotServable("it is called through forward=")
    task, source = setup.problem.serving, record_of(result.model).source or {}
    batches = [
        parts_of(b)[0] for b in (setup.workload.example, setup.splits.first, next(iter(setup.splits.calibration)))
    ]
    (inputs, positional), *others = (_named_inputs(setup.caller, batch) for batch in batches)
    model = copy_of(result.model, True, own_buffers(result.model))
    outputs = [named_tensors(setup.caller(model, batch)) for batch in batches[:2]]
    if task and not all(isinstance(value, Tensor) for value in inputs.values()):
        inputs = {}  # such as a prompt's length, so it takes raw inputs only
    if not outputs[0] or not all(isinstance(value, Tensor) for value in inputs.values()):
        raise NotServable("its inputs or outputs are not plain tensors")
    architecture = None
    try:
        signature = (
            _task_signature(task, list(inputs))
            if task
            else ModelSignature(
                _schema(inputs, [named for named, _ in others], named=list(inputs) != ["input_0"]),
                _schema(outputs[0], outputs[1:], named=list(outputs[0]) != ["output"]),
            )
        )
        if not _stands_alone(data / "model", source):
            secrets = arguments_of(source, result.model).withheld_texts() if "factory" in source else ()
            architecture = Architecture.of(setup.builder.untouched, secrets)
            (data / "architecture.pkl").write_bytes(architecture.pickled)
    except Exception as error:  # pickling runs the model's own code
        raise NotServable(one_line(error)) from error
    dtypes = {name: str(tensor.numpy().dtype) for name, tensor in inputs.items()}
    call = {"format_version": migrations.CALL.version, "positional": positional, "dtypes": dtypes, "task": task}
    write_json(call, data / "call.json")
    loader = "autoq.tasks.serving" if task else "autoq.storage.serving"
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    imported = _check_elsewhere(data, loader, arrays, outputs[0], architecture) or []
    names = {"torch", "numpy", "safetensors", "cloudpickle", result.runtime}
    if architecture:
        names |= architecture.distributions(imported)
    elif result.runtime == "torch":
        names.add("transformers")
    names |= {"sentence-transformers"} if "sentence_transformers" in source else set()
    names |= set(filter(_is_installed, _FOR_TASKS)) if task else set()
    # MLflow asks for an input example, which would put the user's data into the model.
    with tempfile.TemporaryDirectory() as code, warnings.catch_warnings(action="ignore"):
        if architecture:
            architecture.write_modules(Path(code), imported)
        mlflow.pyfunc.save_model(
            str(target),
            loader_module=loader,
            data_path=str(data),
            signature=signature,
            code_paths=[str(path) for path in (_AUTOQ, *sorted(Path(code).iterdir()))],
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in sorted(names)],
        )
