"""torch's own int8 matrix multiply: quickest for a few rows with VNNI, and far slower than float without."""

from functools import cache

import torch
from torch import Tensor

from autoq import torch_private
from autoq.quant.geometry import Geometry
from autoq.quant.kernels import onednn
from autoq.quant.kernels.base import NO_EPILOGUE, Epilogue, Kernel, to_float
from autoq.quant.kernels.quantizer import QuantizedTensor
from autoq.quant.machine import has


@cache
def _saturates() -> bool:
    full = torch.full((32, 64), 127, dtype=torch.int8)
    return bool((torch_private.int_mm(full, full.T) != 127 * 127 * 64).any())


class IntMm(Kernel):
    name = "int_mm"

    def why_missing(self) -> str | None:
        return "torch._int_mm saturates on this CPU" if _saturates() else None

    def supports(self, geometry: Geometry) -> bool:
        # With a dimension of 1 the strides are ambiguous, and torch's oneDNN path misreads them.
        return not (geometry.dims or geometry.weight_group) and min(geometry.inputs, geometry.outputs) > 1

    def is_fast(self) -> bool:
        return has("avx512_vnni") and bool(torch.backends.mkldnn.enabled) and not onednn.saturates()

    def pack(self, weight: Tensor, geometry: Geometry, qmax: int) -> tuple[Tensor, Tensor]:
        return weight.t(), weight.sum(1, dtype=torch.int32)

    def unpack(self, packed: tuple[Tensor, Tensor]) -> Tensor:
        return packed[0].t()

    def run(
        self,
        packed: tuple[Tensor, Tensor],
        x: QuantizedTensor,
        scale: Tensor,
        bias: Tensor,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> Tensor | QuantizedTensor:
        weight, totals = packed
        signed = (x.values.reshape(-1, weight.shape[0]) ^ 128).to(torch.int8)
        sums = torch_private.int_mm(signed, weight) + (128 - x.zero[:, None]) * totals
        return epilogue.apply(to_float(sums, x, scale, bias).reshape(*x.values.shape[:-1], weight.shape[1]))
