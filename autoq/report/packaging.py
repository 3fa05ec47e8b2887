"""Packs a delivered model as an MLflow pyfunc model that carries autoq's code."""

import pickle
import sys
import sysconfig
import tempfile
import warnings
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

import cloudpickle
import mlflow.pyfunc
import torch
from mlflow.entities import LoggedModelOutput
from mlflow.models import ModelSignature
from mlflow.types import Schema, TensorSpec
from torch import Tensor, nn

import autoq
from autoq.errors import one_line
from autoq.quant.batches import inputs_of, named_tensors
from autoq.quant.builder import record_of
from autoq.quant.copies import hollow
from autoq.report.files import write_json
from autoq.report.result import Result
from autoq.search.setup import Setup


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


def _is_installed(module: Any) -> bool:
    file, paths = getattr(module, "__file__", None), sysconfig.get_paths()
    inside = (
        file is None or file.startswith((paths["stdlib"], paths["purelib"], paths["platlib"])) or "-packages" in file
    )
    return inside or module.__name__.partition(".")[0] == "autoq"


def _architecture(model: nn.Module) -> bytes:
    """The float model without its weights. Classes from the user's own files travel by value."""
    homes = {sys.modules.get(cls.__module__) for module in model.modules() for cls in type(module).__mro__}
    own = [
        m for m in homes if m and not _is_installed(m) and m.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ]
    try:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        return cloudpickle.dumps(hollow(model))
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _requirements(result: Result, model: nn.Module) -> list[str]:
    names = {"torch", "numpy", "safetensors", "cloudpickle", result.runtime}
    if result.runtime == "torch":
        roots = {type(module).__module__.partition(".")[0] for module in model.modules()} - {"torch", "autoq"}
        if roots := {root for root in roots if root in sys.modules and _is_installed(sys.modules[root])}:
            names.update(name for root in roots for name in packages_distributions().get(root, ()))
    return [f"{name}=={version(name).partition('+')[0]}" for name in sorted(names)]


@torch.no_grad()
def _pack(result: Result, setup: Setup, data: Path, target: Path) -> str | None:
    """Says why not, if the model cannot be served."""
    if setup.caller.forward:
        return "it is called through forward="
    batches = setup.workload.example, setup.splits.first, next(iter(setup.splits.calibration))
    (inputs, positional), *others = map(_named_inputs, batches)
    outputs = [named_tensors(setup.caller(setup.builder.float_model, batch)) for batch in batches[:2]]
    if not outputs[0] or not all(isinstance(value, Tensor) for value in inputs.values()):
        return "its inputs or outputs are not plain tensors"
    try:
        signature = ModelSignature(
            _schema(inputs, [named for named, _ in others], named=list(inputs) != ["input_0"]),
            _schema(outputs[0], outputs[1:], named=list(outputs[0]) != ["output"]),
        )
        if result.runtime == "torch" and "transformers" not in (record_of(result.model).source or {}):
            (data / "architecture.pkl").write_bytes(_architecture(setup.builder.untouched))
    except (TypeError, pickle.PicklingError) as error:
        return one_line(error)
    write_json({"positional": positional}, data / "call.json")
    requirements = _requirements(result, setup.builder.float_model)
    # MLflow asks for an input example, which would put the user's data into the model.
    with warnings.catch_warnings(action="ignore"):
        mlflow.pyfunc.save_model(
            str(target),
            loader_module="autoq.quant.serving",
            data_path=str(data),
            signature=signature,
            code_paths=[str(Path(autoq.__file__).parent)],
            pip_requirements=requirements,
        )
    return None


def log_model(
    client: Any, experiment_id: str, run_id: str, name: str, result: Result, setup: Setup
) -> tuple[str | None, str | None]:
    """The logged model's URI, or else why there is only the saved folder."""
    with tempfile.TemporaryDirectory() as scratch:
        data, packed = Path(scratch, "autoq"), Path(scratch, "packed")
        result.save(data / "model")
        if why_not := _pack(result, setup, data, packed):
            client.log_artifacts(run_id, str(data / "model"), name)
            return None, why_not
        tags = {"verdict": result.verdict, "trial": str(result.trial)}
        logged = client.create_logged_model(experiment_id, name, run_id, tags)
        client.log_model_artifacts(logged.model_id, str(packed))
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
    return logged.model_uri, None
