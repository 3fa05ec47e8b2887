"""Saves a quantized model, and loads it back exactly or not at all."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autoq.errors import InputError, one_line
from autoq.models.arguments import storable
from autoq.models.copies import copy_of
from autoq.models.sentence_transformers import sentence_sources
from autoq.models.sources import adopt, architecture_from, source_of, written_by
from autoq.models.transformers import companions
from autoq.quant import machine
from autoq.quant.builder import Record, Rewrites, amend, architecture_of, assemble, record_of
from autoq.quant.choice import SKIP, Plan
from autoq.quant.discovery import find_layers, prepare
from autoq.quant.kernels.native import Native
from autoq.quant.kernels.registry import KERNELS
from autoq.quant.layers.base import ANCHOR, QuantLayer
from autoq.quant.layers.embedding import unsigned
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.ties import borrowed
from autoq.runtimes.onnx.model import OnnxModel
from autoq.storage import folder, state, tensor_file
from autoq.storage.identity import is_as_judged
from autoq.storage.manifest import Description, Manifest


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers under all their names, with the buffers that a state dict leaves out."""
    found = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    found = {name: tensor for name, tensor in found.items() if name.rpartition(".")[2] != ANCHOR}
    modules = list(model.named_modules(remove_duplicate=False))
    unpacked = {layer: layer.qweight for layer in {module for _, module in modules} if isinstance(layer, Int8Linear)}
    return found | {f"{name}.qweight".removeprefix("."): unpacked[part] for name, part in modules if part in unpacked}


def _borrowed_tables(model: nn.Module) -> dict[str, str]:
    """The tables' codes that are a linear layer's, with the name of those. One tensor in both is an alias instead."""
    names = {module: f"{name}.qweight".removeprefix(".") for name, module in model.named_modules()}
    pairs = [(table, head) for table, head in borrowed(model).items() if not table.qweight.is_set_to(head.qweight)]
    return {names[table]: names[head] for table, head in pairs if table.qweight.equal(unsigned(head.qweight))}


def _save_torch(model: nn.Module, path: Path, description: Description, files: Mapping[str, bytes]) -> None:
    others: dict[str, Tensor] = {}
    description["state"] = state.describe(model, others) | {"tensors": list(others)}
    description["tables"] = _borrowed_tables(model)
    contents = tensor_file.Contents.of(_tensors(model) | others, left_out=description["tables"])
    description["aliases"], description["forms"] = contents.aliases, contents.forms
    for name, module in model.named_modules():
        if isinstance(module, QuantLayer):
            description["dtypes"][name] = str(module.float_dtype).removeprefix("torch.")
    record = record_of(model)
    description["rewrites"], description["architecture"] = asdict(record.rewrites), record.architecture
    folder.write(path, description, "model.safetensors", contents.write, files)


def _record_to_save(model: nn.Module) -> Record:
    """A verdict is for the model that was judged. Another gets no card, and only fresh rows can certify it."""
    record = record_of(model)
    evidence = record.evidence or {}
    if "model" not in evidence or is_as_judged(model, evidence["model"]):
        return record
    warnings.warn(
        "the model has changed since it was judged, so it is saved with no verdict and no card. A card that you have "
        "edited stays in its folder, and no longer holds",
        stacklevel=3,
    )
    files = {name: content for name, content in record.files.items() if name != companions.CARD}
    return replace(record, evidence=evidence | {"finalists": None}, files=files)


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a folder that `load` reads. A crash on the way leaves the model that was there whole."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    record = _record_to_save(model)
    source = storable(record.source, model)
    if "factory" not in (source or {}) and (now := source_of(model)):
        source = (source or {}) | now
    files = companions.to_save(source, record.files)
    files.pop(folder.MANIFEST, None)
    description = Description(
        runtime=model.runtime if isinstance(model, OnnxModel) else "torch",
        plan=record.plan.to_dict(),
        machine=machine.describe(),
        source=source,
        evidence=record.evidence,
        signature=asdict(model.signature) if isinstance(model, OnnxModel) else {},
        rewrites={},
        architecture={},
        dtypes={},
        aliases={},
        tables={},
        forms={},
        state={},
    )
    if isinstance(model, OnnxModel):
        folder.write(Path(path), description, "model.onnx", lambda file: file.write_bytes(model.graph), files)
    else:
        _save_torch(model, Path(path), description, files)


def _check_architecture(saved: Mapping[str, Any], found: Mapping[str, Any], grown: set[str]) -> None:
    """A setting that only one side has may be a library's doing, so only those on both sides are compared."""
    for names, side in (saved.keys() - found.keys(), "lacks"), (found.keys() - saved.keys(), "has an extra"):
        if names:
            raise InputError(f'wrong architecture: the model {side} module "{min(names)}"')
    for name, settings in saved.items():
        for key, value in settings.items():
            if found[name].get(key, value) != value and not (name in grown and value.lstrip("-").isdecimal()):
                raise InputError(
                    f'wrong architecture: "{name}" has {key} {found[name][key]}, but was saved with {value}'
                )


def _check_tensors(model: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    expected = _tensors(model)
    if missing := expected.keys() - tensors.keys():
        raise InputError(
            f'{path}: tensor "{min(missing)}" is missing; the file is incomplete, or the architecture wrong'
        )
    if extra := tensors.keys() - expected.keys():
        raise InputError(f'{path}: extra tensor "{min(extra)}" has no place in this architecture')
    for name, tensor in expected.items():
        found = tensors[name]
        strict = isinstance(model.get_submodule(name.rpartition(".")[0]), QuantLayer)
        if found.shape != tensor.shape or (strict and found.dtype != tensor.dtype):
            raise InputError(
                f'wrong architecture: tensor "{name}" is {tensor.dtype} {list(tensor.shape)} in the model, '
                f"but {found.dtype} {list(found.shape)} in {path}"
            )


def _assign(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[Any, Any]:
    """The tensors map the file, and would change with it. So each is copied, once, which keeps ties.

    Returns what took each float tensor's place, for whatever else of the model holds the old one.
    """
    replaced = {}
    copies: dict[int, Tensor] = {}
    parameters: dict[int, nn.Parameter] = {}
    for name, tensor in tensors.items():
        owner, _, key = name.rpartition(".")
        module = model.get_submodule(owner)
        if key == "qweight" and isinstance(module, Int8Linear) and isinstance(KERNELS[module.kernel], Native):
            module.qweight = tensor  # packing copies it
            continue
        own = copies[id(tensor)] = copies[id(tensor)] if id(tensor) in copies else tensor.clone()
        if (old := module._parameters.get(key)) is not None:
            own = parameters.setdefault(id(tensor), nn.Parameter(own, old.requires_grad))
        if not isinstance(module, QuantLayer):
            replaced[getattr(module, key)] = own
        setattr(module, key, own)
    return replaced


def _load_torch(manifest: Manifest, path: Path, architecture: nn.Module, fuse: bool) -> nn.Module:
    tensors = tensor_file.read(path, manifest["forms"])
    tensors |= {name: unsigned(tensors[head]) for name, head in manifest["tables"].items() if head in tensors}
    tensors |= {name: tensors[first] for name, first in manifest["aliases"].items() if first in tensors}
    held, plan, rewrites = manifest["state"], Plan.from_dict(manifest["plan"]), Rewrites(**manifest["rewrites"])
    childless = {name for name, settings in manifest["architecture"].items() if "class" in settings}
    prepared = prepare(architecture, rewrites.grafts, whole=childless)
    _check_architecture(manifest["architecture"], architecture_of(prepared), state.regrow(prepared, held, tensors))
    layers, built, wanted = find_layers(prepared), {}, plan.kernels
    for name, choice in plan.items():
        if choice != SKIP or name in plan.kernels:
            if name not in layers or (handler := layers[name].handler) is None:
                raise InputError(
                    f'wrong architecture: "{name}" is not a layer that autoq knows; see autoq.register_layer'
                )
            built[name] = handler.blank(layers[name], choice, wanted.get(name))
    filled = copy_of(prepared, True, {layers[name].module: layer for name, layer in built.items()})
    others = set(held["tensors"])
    registered = {name: tensor for name, tensor in tensors.items() if name not in others}
    _check_tensors(filled, registered, path)
    folder.verify(path, manifest["data"])
    replaced = state.loose_replacements(filled, held, tensors) | _assign(filled, registered)
    for name, dtype in manifest["dtypes"].items():
        filled.get_submodule(name).present_as(getattr(torch, dtype))  # type: ignore[operator]
    kernels = {name: str(layer.kernel) for name, layer in built.items()}
    if moved := [name for name in kernels if wanted.get(name) not in (None, kernels[name])]:
        warnings.warn(
            f"{len(moved)} layers run on {kernels[moved[0]]} here, not {plan.kernels.get(moved[0])} as on "
            f"{manifest['machine']['cpu']}. The integer sums are the same; check the speed with autoq verify",
            stacklevel=3,
        )
    record = Record(
        replace(plan, kernels=kernels), rewrites, manifest["architecture"], manifest["source"], manifest["evidence"]
    )
    model = assemble(filled, layers, built, record, tensors=replaced, fuse=fuse)
    state.restore_extra(model, held, tensors)
    adopt(model, manifest["source"])
    return model


def load(
    path: str | os.PathLike[str], model: nn.Module | None = None, *, trust_code: bool = False, fuse: bool = True
) -> nn.Module:
    """Reads a folder that `save` wrote. `model` gives the architecture; its weights do not matter.

    A model of transformers or sentence-transformers needs no `model`. Nor does one from a config's factory. That, and
    any code that came with a checkpoint, is run only with `trust_code`. With `fuse=False` only the layers are
    swapped, and the model's own code runs around them.
    """
    manifest, data = folder.read(Path(path))
    if not fuse and manifest["runtime"] != "torch":
        raise InputError(f"fuse=False: {path} is a graph for {manifest['runtime']}, and has no layers to run alone")
    source, files = manifest["source"], folder.read_companions(Path(path), manifest)
    try:
        if manifest["runtime"] != "torch":
            folder.verify(data, manifest["data"])
            return OnnxModel.from_manifest(manifest, data.read_bytes(), files, trust_code)
        with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.inference_mode(False):
            architecture = architecture_from(source, files, trust_code) if model is None else model
            loaded = _load_torch(manifest, data, architecture, fuse)
            if source and source.keys() >= {"transformers", sentence_sources.KEY}:
                sentence_sources.add_head(loaded, source, files, trust_code)
        amend(loaded, files=files)
        return loaded
    except InputError as error:
        if note := written_by(manifest["source"]):
            raise InputError(f"{error}. {note}") from None
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else one_line(error)
        raise InputError(f"{Path(path, folder.MANIFEST)} is damaged, or is not for this model: {cause}") from error
