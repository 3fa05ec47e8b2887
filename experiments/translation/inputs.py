"""A worker for what is not timed: tokenizing, speaking, feature extraction, conversion and scoring."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import pandas as pd
import sacrebleu
import soundfile
import transformers
from scipy.signal import resample_poly

from experiments.translation.tasks import Task

_FIRST_ROW = 400  # the configs in experiments/tasks calibrate and validate on earlier questions only
_PREFIX = "translate English to German: "
_SAMPLE_RATE = 16000

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@cache
def _processor(checkpoint: str) -> Any:
    return transformers.AutoProcessor.from_pretrained(checkpoint)


def _questions(data: Path, count: int) -> pd.DataFrame:
    table = pd.read_csv(data / "xquad/questions.csv")[_FIRST_ROW:]
    if len(table) < count:
        raise SystemExit(f"{count} rows were asked for, and there are {len(table)}")
    return table[:count]


def _spoken(text: str) -> np.ndarray:
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", file.name], input=text, text=True, check=True)
        sound, rate = soundfile.read(file.name, dtype="float32")
    return resample_poly(sound, _SAMPLE_RATE, rate)


def _features(task: Task, text: str, file: Path) -> np.ndarray:
    if not file.exists():
        inputs = _processor(task.checkpoint)(_spoken(text), sampling_rate=_SAMPLE_RATE, return_tensors="np")
        np.save(file, np.ascontiguousarray(inputs["input_features"]))
    return np.load(file)


def examples(task: Task, data: Path, count: int, folder: Path) -> list[np.ndarray]:
    """Each is a batch of one: token ids, or the log-mel features of speech, which are kept in `folder`."""
    texts = _questions(data, count)["english"]
    if task.is_speech:
        return [_features(task, text, folder / f"features-{row}.npy") for row, text in texts.items()]
    return [np.array([_processor(task.checkpoint)(_PREFIX + text)["input_ids"]]) for text in texts]


def convert(task: Task, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(task.checkpoint).convert(str(folder), quantization="int8", force=True)


def score(task: Task, data: Path, answers: list[list[int]]) -> str:
    questions = _questions(data, len(answers))
    texts = _processor(task.checkpoint).batch_decode(answers, skip_special_tokens=True)
    if not task.is_speech:
        return f"{sacrebleu.corpus_chrf(texts, [list(questions['german'])]).score:.2f}"
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    return f"{jiwer.wer(plain(list(questions['english'])), plain(texts)):.1%}"
