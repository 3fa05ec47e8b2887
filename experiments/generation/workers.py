"""Runs each tool in a process of its own, so that it has its own environment and its own pool of threads."""

import importlib
import os
import pickle
import random
import subprocess
import sys
import time
from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter
from typing import Any, TypeVar

# For autoq and oneDNN; then for the kernels of torch, MKL, OpenVINO and CTranslate2.
AVX2_ONLY = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
}
_PAUSE = 0.05  # seconds before each turn, for the last tool's idle threads to stop spinning

Key = TypeVar("Key", bound=Hashable)


class Worker:
    """Calls the functions of one module. It ends when this process does."""

    def __init__(self, module: str, threads: int, environment: Mapping[str, str]) -> None:
        self._module = module
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "OMP_NUM_THREADS": str(threads), **environment},
        )

    def call(self, function: str, *arguments: Any) -> Any:
        pickle.dump((function, arguments), self._process.stdin)
        self._process.stdin.flush()
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            raise SystemExit(f"The worker for {self._module} ended in {function}; its error is above.") from None


def take_turns(turns: Mapping[Key, Callable[[], Any]], rounds: int) -> dict[Key, list[Any]]:
    """What each turn returned in each round. Every round has another order."""
    results: dict[Key, list[Any]] = {key: [] for key in turns}
    for seed in range(rounds):
        for key in random.Random(seed).sample(list(turns), len(turns)):
            time.sleep(_PAUSE)
            results[key].append(turns[key]())
    return results


def _serve(name: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a tool prints must not get into the replies
    module = importlib.import_module(name)
    while sys.stdin.buffer.peek():
        function, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(attrgetter(function)(module)(*arguments), replies)
        replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
