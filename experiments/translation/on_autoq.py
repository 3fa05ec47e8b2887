"""A worker for autoq's models and the float one, called through their own `generate`."""

import logging
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import autoq
from autoq.quant import machine
from autoq.quant.kernels.engine import engine
from experiments.generation.native_share import share_outside_native_code
from experiments.translation.tasks import MOST_TOKENS, Task

# A saved model's folder; or the switches that go with the uniform recipe; or None for the float model.
Source = Path | tuple[str, ...] | None

_UNIFORM = autoq.Choice("dynamic", per_token=True)

logging.disable(logging.WARNING)
transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)


@cache
def _model(checkpoint: str, is_speech: bool, source: Source) -> Any:
    if isinstance(source, Path):
        return autoq.load(source)
    if source is None:
        kind = transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
        return kind.from_pretrained(checkpoint)
    plan = autoq.Plan({"": _UNIFORM}, dict.fromkeys(source, True))
    return autoq.quantize(_model(checkpoint, is_speech, None), plan)


def _arguments(task: Task, example: np.ndarray) -> dict[str, Any]:
    tensor = torch.from_numpy(example)
    arguments = {"num_beams": task.beams, "max_new_tokens": MOST_TOKENS, "do_sample": False}
    if task.beams > 1:
        arguments["early_stopping"] = True  # as CTranslate2 does: when as many answers have ended as there are beams
    if task.is_speech:
        return arguments | {"input_features": tensor, "language": "en", "task": "transcribe"}
    return arguments | {"input_ids": tensor, "attention_mask": torch.ones_like(tensor)}


def generate(task: Task, source: Source, threads: int, examples: list[np.ndarray]) -> tuple[list[list[int]], float]:
    """Each example's tokens, less those that start and end it, and the seconds that they took in all."""
    torch.set_num_threads(threads)
    model = _model(task.checkpoint, task.is_speech, source)
    marks = model.generation_config.decoder_start_token_id, model.generation_config.eos_token_id
    answers, seconds = [], 0.0
    for example in examples:
        arguments = _arguments(task, example)
        start = time.perf_counter()
        output = model.generate(**arguments)
        seconds += time.perf_counter() - start
        answers.append([token for token in output[0].tolist() if token not in marks])
    return answers, seconds


def share_outside(task: Task, source: Source, threads: int, examples: list[np.ndarray]) -> float:
    return share_outside_native_code(lambda: generate(task, source, threads, examples))


def describe() -> str:
    return f"autoq's {engine().name} engine, on {machine.cpu()}"
