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
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from autoq.errors import InputError, one_line
from autoq.models.batches import distinct, named_tensors
from autoq.models.copies import copy_of
from autoq.quant.builder import Builder, size_of
from autoq.quant.calibrator import first_input
from autoq.quant.layers.base import Layer
from autoq.quant.layers.linear_handler import LinearHandler
from autoq.runtimes.onnx.failures import failing_module
from autoq.runtimes.onnx.model import Signature
from autoq.runtimes.onnx.rows import keep_read_tokens
from autoq.runtimes.onnx.shape_bounds import ShapeBounds
from autoq.runtimes.shapes import bounds_of
from autoq.runtimes.tracing import Flat, layout_of

OPSET = 20
DOMAIN = "autoq"


def has_onnx_form(layer: Layer) -> bool:
    return layer.handler is not None and (
        isinstance(layer.handler, LinearHandler) or isinstance(layer.source, nn.Embedding)
    )


def _placeholder(name: str, module: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
    x = first_input(args, kwargs)
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::Layer",
        [x],
        {"layer": f"/{name}", "rank": x.dim()},
        dtype=output.dtype,
        shape=output.shape,
        version=1,
    )


def layer_at(placeholder: onnx.NodeProto) -> str:
    return onnx.helper.get_node_attr_value(placeholder, "layer").decode().removeprefix("/")


def _lean_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **others: Any,
) -> Tensor:
    """The exporter's own form reshapes the keys through three nodes, and searches every weight for NaN."""
    if dropout_p or is_causal or any(others.values()):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **others)
    scores = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is None:
        return scores.softmax(-1) @ value
    # What is made from the mask alone is the same in every layer, and is computed once.
    added = torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
    sees = (added > -torch.inf).any(-1, keepdim=True)  # a row that sees no key gives zeros
    return (scores + torch.where(sees, added, 0.0)).softmax(-1) @ value * sees.to(value.dtype)


class _LeanAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_lean_attention if func is F.scaled_dot_product_attention else func)(*args, **(kwargs or {}))


class _Lean(Flat):
    def forward(self, *inputs: Tensor) -> Any:
        with _LeanAttention():
            return super().forward(*inputs)


def _name_axes(graph: onnx.GraphProto, bounds: ShapeBounds) -> None:
    names = {}
    for value in graph.input:
        for dim, axis in zip(value.type.tensor_type.shape.dim, bounds.axes[value.name], strict=True):
            if isinstance(axis, int):
                dim.dim_value = axis
            else:
                names[dim.dim_param], dim.dim_param = axis, axis
    for value in graph.output:
        for place, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param.isdecimal():
                dim.dim_value = int(dim.dim_param)
            elif dim.dim_param:
                dim.dim_param = names.get(dim.dim_param, f"{value.name}_axis_{place}")


def export(builder: Builder, batches: Sequence[Any]) -> tuple[onnx.ModelProto, Signature, dict[str, Tensor]]:
    """Also returns the inputs that it was traced with."""
    if size_of(builder.prepared) >= 2**31:
        raise InputError("the model's weights take 2 GiB or more, which is the limit of one ONNX file")
    if any(p.is_floating_point() and p.dtype != torch.float32 for p in builder.prepared.parameters()):
        raise InputError("the ONNX runtimes take float32 models only; convert the model with .float()")
    flat = _Lean(copy_of(builder.prepared, share=True), builder.caller, batches[0])
    output = flat.call(flat.example(batches)[0])
    for name, layer in builder.layers.items():
        if has_onnx_form(layer):
            flat.model.get_submodule(name).register_forward_hook(
                partial(_placeholder, name), prepend=True, with_kwargs=True
            )
    names = distinct([f"{name}_out" if name in flat.names else name for name in named_tensors(output)])
    disabled = logging.root.manager.disable
    try:
        logging.disable(logging.WARNING)
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            # The ONNX exporter's own tracing would put off its guards until run time, and then drop them.
            traced, inputs = flat.exported(batches)
            bounds = bounds_of(traced, inputs)
            program: Any = torch.onnx.export(
                traced, input_names=flat.names, output_names=names, opset_version=OPSET, dynamo=True, verbose=False
            )
    except Exception as error:
        cause = one_line(error.__cause__ or error)
        where = f' at "{module}"' if (module := failing_module(error, flat.model)) else ""
        raise InputError(f"the model cannot be exported to ONNX{where} ({cause}); use runtime: torch") from error
    finally:
        logging.disable(disabled)
    model = program.model_proto
    linears = {name for name, layer in builder.layers.items() if isinstance(layer.source, nn.Linear)}
    keep_read_tokens(model.graph, lambda node: node.domain == DOMAIN and layer_at(node) in linears)
    # The exporter's notes hold stack traces, with the user's paths.
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.initializer):
        del part.metadata_props[:]
    del model.graph.value_info[:]
    _name_axes(model.graph, bounds)
    masks = {
        name for batch in batches for name, t in zip(flat.names, flat.tensors(batch), strict=True) if t.isinf().any()
    }
    return model, Signature(flat.names, layout_of(output), bounds, sorted(masks)), inputs
