"""Records the call of an LSTM or a GRU, and describes its parts to the compiler."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from autoq.capture.torch_calls import TorchCall, torch_call
from autoq.capture.values import Externals
from autoq.engine.ir.recurrent_ops import Recur
from autoq.engine.ir.sizes import Guards
from autoq.engine.ir.views import View, views_in
from autoq.quant.layers.recurrent import QuantRecurrent

RECURRENT = (nn.LSTM, nn.GRU, QuantRecurrent)


def recurrent_op(
    guards: Guards, layers: tuple[str, ...], layer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Recur | None:
    """None unless the layer is recurrent, and is given a batch of sequences that is not packed."""
    if not isinstance(layer, RECURRENT):
        return None
    arguments = dict(zip(("input", "hx"), args, strict=False)) | dict(kwargs)
    x = arguments.get("input")
    if not isinstance(x, View) or x.rank != 3 or x.is_empty() or not guards.equal(x.shape[2], layer.input_size):
        return None
    directions = 2 if layer.bidirectional else 1
    widths = [layer.proj_size or layer.hidden_size]
    if layer.mode == "LSTM":
        widths.append(layer.hidden_size)
    sequences = x.shape[0 if layer.batch_first else 1]
    last_state = [View.new(x.dtype, (layer.num_layers * directions, sequences, width)) for width in widths]
    first_state = views_in(arguments.get("hx"))
    for first, last in zip(first_state, last_state, strict=False):
        if first.rank != 3 or first.dtype != x.dtype or not all(map(guards.equal, first.shape, last.shape)):
            return None
    return Recur(
        kind="lstm" if layer.mode == "LSTM" else "gru",
        x=x,
        state=tuple(first_state),
        batch_first=layer.batch_first,
        directions=directions,
        layers=layers,
        out=(View.new(x.dtype, (*x.shape[:2], directions * widths[0])), *last_state),
    )


def native_parts(layers: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """The linear layers within those recurrent layers that native code can step through."""
    return {
        f"{name}.{key}": part
        for name, layer in layers.items()
        if isinstance(layer, QuantRecurrent) and layer.steps_natively
        for key, part in layer.named_children()
    }


@torch_call.register
def _recur(op: Recur, externals: Externals) -> TorchCall:
    state = op.state[0] if len(op.state) == 1 else op.state or None
    return TorchCall(externals.layers[op.layers[0]].forward, (op.x, state))
