"""A worker for CTranslate2's int8. Its back end is chosen by the environment, once for each process."""

import json
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from experiments.translation.tasks import MOST_TOKENS, Task

# Its converters import these where they can. Without them, it starts sooner and has the only OpenMP runtime here.
sys.modules.update(torch=None, transformers=None)

import ctranslate2  # noqa: E402

_WHISPER_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


@cache
def _model(is_speech: bool, folder: Path, threads: int) -> tuple[Any, list[str]]:
    """With its vocabulary, if it takes tokens as strings."""
    settings = {"device": "cpu", "compute_type": "int8", "inter_threads": 1, "intra_threads": threads}
    if is_speech:
        return ctranslate2.models.Whisper(str(folder), **settings), []
    vocabulary = json.loads((folder / "shared_vocabulary.json").read_bytes())
    return ctranslate2.Translator(str(folder), **settings), vocabulary


def generate(task: Task, folder: Path, threads: int, examples: list[np.ndarray]) -> tuple[list[list[int]], float]:
    """Each example's tokens, and the seconds that they took in all."""
    model, vocabulary = _model(task.is_speech, folder, threads)
    ids_of = {token: number for number, token in enumerate(vocabulary)}
    answers, seconds = [], 0.0
    for example in examples:
        if task.is_speech:
            features = ctranslate2.StorageView.from_array(example)
            start = time.perf_counter()
            # It generates up to half of max_length, and suppresses the tokens that the checkpoint lists.
            (result,) = model.generate(features, [_WHISPER_PROMPT], beam_size=task.beams, max_length=2 * MOST_TOKENS)
            seconds += time.perf_counter() - start
            answers.append(result.sequences_ids[0])
        else:
            tokens = [vocabulary[number] for number in example[0]]
            start = time.perf_counter()
            (result,) = model.translate_batch(
                [tokens], beam_size=task.beams, max_decoding_length=MOST_TOKENS, min_decoding_length=0
            )
            seconds += time.perf_counter() - start
            answers.append([ids_of[token] for token in result.hypotheses[0]])
    return answers, seconds


def describe() -> str:
    return f"CTranslate2 {ctranslate2.__version__}"
