"""Between torch's dtypes and the IR's."""

from functools import cache

import torch

from autoq.engine.ir.dtypes import DType


@cache
def ir_dtype(dtype: torch.dtype) -> DType:
    return DType(str(dtype).removeprefix("torch."), dtype.itemsize)


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)
