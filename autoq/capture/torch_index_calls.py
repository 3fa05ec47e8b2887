"""What the operations of `index_ops` are in torch."""

from typing import Any

import torch
from torch import Tensor

from autoq.capture.dtypes import torch_dtype
from autoq.capture.torch_calls import TorchCall, torch_call
from autoq.capture.values import Externals
from autoq.engine.ir.index_ops import Expect, Full, Tally

_TALLIES: dict[str, Any] = {
    "sum": torch.sum,
    "cumulative_sum": torch.cumsum,
    "minimum": torch.amin,
    "maximum": torch.amax,
    "argmax": torch.argmax,
}


@torch_call.register
def _full(op: Full, externals: Externals) -> TorchCall:
    return TorchCall(torch.full, ((), op.value), {"dtype": torch_dtype(op.out.dtype), "device": torch.device("cpu")})


@torch_call.register
def _tally(op: Tally, externals: Externals) -> TorchCall:
    function, dtype = _TALLIES[op.kind], torch_dtype(op.out.dtype)
    return TorchCall(lambda x: function(x, -1).to(dtype), (op.x,))


@torch_call.register
def _expect(op: Expect, externals: Externals) -> TorchCall:
    return TorchCall(Tensor.item, op.args)
