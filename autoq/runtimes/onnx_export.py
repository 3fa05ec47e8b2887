"""Exports the float graph once, with a placeholder where each layer was. Each trial fills those in."""

import contextlib
import io
import logging
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from autoq.errors import InputError, one_line
from autoq.quant.batches import named_tensors
from autoq.quant.builder import Builder, size_of
from autoq.quant.discovery import copy_of
from autoq.quant.layers.base import Layer
from autoq.quant.layers.linear import Products
from autoq.quant.onnx_model import Signature
from autoq.runtimes.tracing import Flat, layout_of

OPSET = 20
DOMAIN = "autoq"


def has_onnx_form(layer: Layer) -> bool:
    return layer.family is not None and (isinstance(layer.family, Products) or isinstance(layer.source, nn.Embedding))


def _placeholder(name: str, module: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
    x = args[0] if args else next(iter(kwargs.values()))
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::Layer",
        [x],
        {"layer": f"/{name}", "rank": x.dim()},
        dtype=output.dtype,
        shape=output.shape,
        version=1,
    )


def export(builder: Builder, batches: Sequence[Any]) -> tuple[onnx.ModelProto, Signature]:
    if size_of(builder.prepared) >= 2**31:
        raise InputError("the model's weights take 2 GiB or more, which is the limit of one ONNX file")
    if any(p.is_floating_point() and p.dtype != torch.float32 for p in builder.prepared.parameters()):
        raise InputError("the ONNX runtimes take float32 models only; convert the model with .float()")
    flat = Flat(copy_of(builder.prepared, share=True), builder.caller, batches[0])
    inputs, shapes = flat.example(batches)
    output = flat.call([tensor.clone() for tensor in inputs])
    for name, layer in builder.layers.items():
        if has_onnx_form(layer):
            flat.model.get_submodule(name).register_forward_hook(
                partial(_placeholder, name), prepend=True, with_kwargs=True
            )
    names = [f"{name}_out" if name in flat.names else name for name in named_tensors(output)]
    disabled = logging.root.manager.disable
    try:
        logging.disable(logging.WARNING)
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                flat,
                inputs,
                dynamic_shapes=shapes,
                input_names=flat.names,
                output_names=names,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause = one_line(error.__cause__ or error)
        raise InputError(f"the model cannot be exported to ONNX ({cause}); use runtime: torch") from error
    finally:
        logging.disable(disabled)
    assert program
    model = program.model_proto
    # The exporter's notes hold stack traces, with the user's paths.
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.initializer):
        del part.metadata_props[:]
    del model.graph.value_info[:]
    return model, Signature(flat.names, layout_of(output))
