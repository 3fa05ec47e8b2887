# mypy: allow-untyped-defs, allow-incomplete-defs
"""Quantizes and multiplies on a CUDA GPU. Imported only there, where Triton comes with torch.

Tensor cores take signed bytes, so codes are stored less 128. Triton reads a kernel's annotations as types of its own,
so only constants have them. Nothing here waits for the GPU, so a model can be recorded as a CUDA graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice


@triton.jit
def _to_codes(x, scale, zero, top: tl.constexpr):
    codes = libdevice.rint(x * tl.div_rn(1.0, scale)) + zero
    return (tl.minimum(tl.maximum(codes, 0.0), top) - 128).to(tl.int8)


@triton.jit
def _read(x, factor, row, column, rows, width: tl.constexpr):
    values = tl.load(x + row * width + column, (row < rows) & (column < width), 0.0).to(tl.float32)
    if factor is not None:
        values *= tl.load(factor + column, column < width, 0.0)
    return values


@triton.jit
def _encode(
    x, out, factor, scales, zeros, rows, width: tl.constexpr, top: tl.constexpr, per_token: tl.constexpr,
    symmetric: tl.constexpr, tall: tl.constexpr, wide: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * tall + tl.arange(0, tall))[:, None]
    columns = tl.arange(0, wide)[None, :]
    first = _read(x, factor, row, columns, rows, width)
    if per_token:
        lows, highs = tl.minimum(first, 0.0), tl.maximum(first, 0.0)
        for start in range(wide, width, wide):
            more = _read(x, factor, row, start + columns, rows, width)
            lows, highs = tl.minimum(lows, more), tl.maximum(highs, more)
        low, high = tl.min(lows, 1, keep_dims=True), tl.max(highs, 1, keep_dims=True)
        if symmetric:
            scale = tl.maximum(tl.div_rn(tl.maximum(-low, high), top * 0.5), 1e-30)
            zero = tl.full(scale.shape, (top + 1) // 2, tl.float32)
        else:
            scale = tl.maximum(tl.div_rn(high - low, top * 1.0), 1e-30)
            zero = tl.minimum(libdevice.rint(tl.div_rn(-low, scale)), top)
        tl.store(scales + row, scale, row < rows)
        tl.store(zeros + row, zero.to(tl.int32), row < rows)
    else:
        scale, zero = tl.load(scales), tl.load(zeros).to(tl.float32)
    tl.store(out + row * width + columns, _to_codes(first, scale, zero, top), (row < rows) & (columns < width))
    for start in range(wide, width, wide):
        column = start + columns
        codes = _to_codes(_read(x, factor, row, column, rows, width), scale, zero, top)
        tl.store(out + row * width + column, codes, (row < rows) & (column < width))


def encode(
    x: Tensor, factor: Tensor | None, scale: Tensor, zero: Tensor, top: int, per_token: bool, symmetric: bool
) -> Tensor:
    """Codes for a contiguous `x`. With `per_token` it writes `scale` and `zero`; otherwise it reads them."""
    out, width = torch.empty_like(x, dtype=torch.int8), x.shape[-1]
    rows, wide = x.numel() // width, min(1 << (width - 1).bit_length(), 4096)
    tall = max(1, 2048 // wide)
    with torch.cuda.device(x.device):
        _encode[(-(-rows // tall),)](x, out, factor, scale, zero, rows, width, top, per_token, symmetric, tall, wide)
    return out


@triton.jit
def _multiply(
    x, x_scale, x_zero, weight, totals, scale, bias, residual, out, factor, out_scale, out_zero, rows,
    outputs: tl.constexpr, depth: tl.constexpr, per_token: tl.constexpr, activation: tl.constexpr, top: tl.constexpr,
    tall: tl.constexpr, wide: tl.constexpr, deep: tl.constexpr,
):  # fmt: skip
    # Programs go down 8 tiles before they go across, so that those running together share inputs in L2.
    across: tl.constexpr = (outputs + wide - 1) // wide
    group, place = tl.program_id(0) // (8 * across), tl.program_id(0) % (8 * across)
    height = tl.minimum(tl.cdiv(rows, tall) - 8 * group, 8)
    row = (8 * group + place % height) * tall + tl.arange(0, tall)
    column = place // height * wide + tl.arange(0, wide)
    # Past the edge, any valid place is read, and the result is not stored.
    m, n, k = tl.minimum(row, rows - 1), tl.minimum(column, outputs - 1), tl.arange(0, deep)
    left = x + m[:, None].to(tl.int64) * depth + k[None, :]
    right = weight + n[None, :].to(tl.int64) * depth + k[:, None]
    sums = tl.zeros((tall, wide), tl.int32)
    for start in range(0, depth, deep):
        if depth % deep == 0:
            a, b = tl.load(left), tl.load(right)
        else:
            a, b = tl.load(left, k[None, :] < depth - start, 0), tl.load(right, k[:, None] < depth - start, 0)
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
        left += deep
        right += deep
    token = (m * per_token)[:, None]
    sums += (128 - tl.load(x_zero + token)) * tl.load(totals + n)[None, :]
    y = sums.to(tl.float32) * (tl.load(scale + n)[None, :] * tl.load(x_scale + token)) + tl.load(bias + n)[None, :]
    at = row[:, None].to(tl.int64) * outputs + column[None, :]
    inside = (row < rows)[:, None] & (column < outputs)[None, :]
    if residual is not None:
        y += tl.load(residual + at, inside).to(tl.float32)
    if activation == "relu":
        y = tl.maximum(y, 0.0)
    elif activation == "gelu":
        y = 0.5 * y * (1.0 + tl.erf(y * 0.70710678))
    elif activation == "gelu_tanh":
        y = y * tl.sigmoid(y * (1.59576912 + 0.0713548163 * y * y))
    if out_scale is not None:
        if factor is not None:
            y *= tl.load(factor + n)[None, :]
        tl.store(out + at, _to_codes(y, tl.load(out_scale), tl.load(out_zero).to(tl.float32), top), inside)
    else:
        tl.store(out + at, y, inside)


def _tiling(rows: int, outputs: int, depth: int) -> tuple[int, int, int, int, int]:
    """A tile's rows, outputs and depth, then its warps and pipeline stages."""
    return (128, 128, 128, 4, 3) if rows * outputs >= 128 * 128 * 128 else (64, 64, 128, 4, 4)


def multiply(
    x: tuple[Tensor, Tensor, Tensor],
    weight: tuple[Tensor, Tensor, Tensor, Tensor],
    residual: Tensor | None,
    activation: str | None,
    out: Tensor,
    encoding: tuple[Tensor | None, Tensor | None, Tensor | None],
    top: int,
) -> None:
    """`x` is codes, scale and zero; `weight` is codes, totals, scale and bias; `encoding` is factor, scale and zero."""
    outputs, depth = weight[0].shape
    rows = out.numel() // outputs
    tall, wide, deep, warps, stages = _tiling(rows, outputs, depth)
    with torch.cuda.device(out.device):
        _multiply[(-(-rows // tall) * -(-outputs // wide),)](
            *x, *weight, residual, out, *encoding, rows, outputs, depth, int(x[1].numel() > 1), activation or "", top,
            tall, wide, deep, num_warps=warps, num_stages=stages,
        )  # fmt: skip
