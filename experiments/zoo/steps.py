"""Where a fused model's time goes, by kind of step."""

import time
from collections import Counter

from torch import Tensor, nn

from autoq.capture.report import fusion_of
from autoq.capture.times import TIMES

_CALLS = 10
_FEW_CHANNELS = 4  # a convolution with no more inputs than this is a stem
_LEAST_SHARE = 0.02  # smaller steps are not listed


def _kind(layer: nn.Module) -> str:
    if not isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return type(layer).__name__
    window = "×".join(map(str, layer.kernel_size))
    if layer.groups > 1:
        return f"depthwise {window}" if layer.groups == layer.in_channels else f"grouped {window}"
    return f"stem {window}" if layer.in_channels <= _FEW_CHANNELS else f"convolution {window}"


def described(quantized: nn.Module, original: nn.Module, x: Tensor) -> str:
    """Its native calls, and the milliseconds of each kind of step."""
    report = fusion_of(quantized, lambda: quantized(x))
    calls = sum(part.get("native_calls", 0) for part in report)
    is_whole = [part["module"] for part in report] == [""] and report[0]["fused"]

    seconds: dict[str, float] = {}
    total = 0.0
    for _ in range(_CALLS):  # noting the steps' times takes time of its own, so the total is from other calls
        start = time.perf_counter()
        quantized(x)
        total += time.perf_counter() - start
        token = TIMES.set(seconds)
        quantized(x)
        TIMES.reset(token)

    layers = dict(original.named_modules())
    kinds: Counter[str] = Counter({"outside native code": total - sum(seconds.values())})
    for name, spent in seconds.items():
        kinds[_kind(layers[name]) if name in layers else name.strip("<>")] += spent
    steps = [
        f"{kind} {1e3 * spent / _CALLS:.2f}" for kind, spent in kinds.most_common() if spent > _LEAST_SHARE * total
    ]
    return f"native calls: {calls}{'' if is_whole else ', not fused whole'}; ms: {', '.join(steps)}"
