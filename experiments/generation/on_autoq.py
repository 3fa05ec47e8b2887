"""A worker for autoq's saved models, called through their own `generate`."""

import logging
import time
from typing import Any

import numpy as np
import torch

import autoq
from autoq.quant import machine
from autoq.quant.kernels.engine import engine
from experiments.generation.native_share import share_outside_native_code
from experiments.generation.sessions import Session, Sessions, Variant

logging.disable(logging.WARNING)
torch.set_grad_enabled(False)


class OnAutoq(Session):
    """`generate` keeps its loop to itself, so an ordinary call is split at the moment when its prefill returns."""

    def __init__(self, variant: Variant) -> None:
        torch.set_num_threads(variant.threads)
        self._model = autoq.load(variant.file)
        prefill = self._model._prefill

        def noted(*args: Any, **kwargs: Any) -> Any:
            output = prefill(*args, **kwargs)
            self.prefilled_at = time.perf_counter()
            return output

        self._model._prefill = noted

    def _generate(self, prompt: list[int], count: int) -> None:
        ids = torch.tensor([prompt])
        settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "use_cache": True}
        output = self._model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        assert output.shape[1] == len(prompt) + count

    def logits(self, ids: list[int]) -> np.ndarray:
        return self._model(torch.tensor([ids]), use_cache=False).logits[0].numpy()

    def prefill_seconds(self, prompt: list[int]) -> float:
        start = time.perf_counter()
        self._generate(prompt, 1)
        return time.perf_counter() - start

    def decoding_seconds(self, prompt: list[int], count: int) -> float:
        self._generate(prompt, count + 1)
        return time.perf_counter() - self.prefilled_at


def share_outside(variant: Variant, prompt: list[int], count: int) -> float:
    session = sessions.warmed(variant, prompt)
    return share_outside_native_code(lambda: session.decoding_seconds(prompt, count), lambda: session.prefilled_at)


def describe() -> str:
    return f"autoq's {engine().name} engine, on {machine.cpu()}"


sessions = Sessions(OnAutoq)
