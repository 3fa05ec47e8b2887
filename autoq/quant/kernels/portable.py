"""Exact on any CPU, and slower than float."""

import torch
from torch import Tensor

from autoq.quant.geometry import Geometry
from autoq.quant.kernels.base import NO_EPILOGUE, Epilogue, Kernel, to_float
from autoq.quant.kernels.quantizer import QuantizedTensor


class Portable(Kernel):
    """Carries the integers in float64, which holds every possible sum exactly and which every BLAS multiplies."""

    name = "portable"

    def is_fast(self) -> bool:
        return False

    def pack(self, weight: Tensor, geometry: Geometry, qmax: int) -> tuple[Tensor, Geometry]:
        return weight, geometry

    def unpack(self, packed: tuple[Tensor, Geometry]) -> Tensor:
        return packed[0]

    def run(
        self,
        packed: tuple[Tensor, Geometry],
        x: QuantizedTensor,
        scale: Tensor,
        bias: Tensor,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> Tensor | QuantizedTensor:
        weight, geometry = packed[1].integers(packed[0]), packed[1]
        centred = x.centred(torch.float64)
        if geometry.dims:
            sums = geometry.apply(centred.movedim(-1, 1), weight.double()).movedim(1, -1)
        else:
            sums = geometry.apply(centred, weight.double())
        return epilogue.apply(to_float(sums, x, scale, bias))
