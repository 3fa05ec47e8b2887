"""How much of a call's time autoq spends in its native library."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from autoq.quant.kernels.engine import engine

_ENTRIES = ("run", "run_instance", "decode", "decode_step", "choose_tokens")


def share_outside_native_code(call: Callable[[], Any], since: Callable[[], float] | None = None) -> float:
    """Whatever torch runs counts as outside, as Python does. `since` tells, afterwards, from which moment to count."""
    library, spans = engine().library.c, []

    def timed(function: Callable[..., int]) -> Callable[..., int]:
        def entry(*arguments: Any) -> int:
            entered = time.perf_counter()
            status = function(*arguments)
            spans.append((entered, time.perf_counter()))
            return status

        return entry

    with ExitStack() as stack:
        for name in _ENTRIES:
            stack.enter_context(mock.patch.object(library, name, timed(getattr(library, name))))
        start = time.perf_counter()
        call()
        end = time.perf_counter()
    if since:
        start = since()
    return 1 - sum(left - entered for entered, left in spans if entered >= start) / (end - start)
