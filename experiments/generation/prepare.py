"""A worker that makes, from the example's model and data, what the peers start from."""

import logging
import math
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autoq.search.setup import Setup
from autoq.tasks.job import problem_for
from experiments import setups
from experiments.generation import gguf_files

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)


@cache
def _setup(data: Path) -> Any:
    return Setup(problem_for(setups.config("smollm2", data)))


def _windows(data: Path, split: str) -> np.ndarray:
    return torch.cat([batch["input_ids"] for batch in getattr(_setup(data).splits, split)]).numpy()


@torch.no_grad()
def write_holdout(data: Path, file: Path) -> None:
    """Its windows, and the float model's perplexity on them."""
    model, windows = _setup(data).builder.float_model, _windows(data, "holdout")
    losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in torch.from_numpy(windows).split(1)]
    np.savez(file, windows=windows, perplexity=math.exp(np.mean(losses)))


def write_gguf(data: Path, file: Path) -> None:
    gguf_files.write_float(_setup(data).builder.float_model, file)


def write_importance(data: Path, file: Path) -> None:
    gguf_files.write_importance(_setup(data).builder.float_model, _windows(data, "calibration"), file)


def write_openvino(data: Path, kind: str, file: Path) -> None:
    from experiments.generation import openvino_files

    if not (source := file.with_name("float.xml")).exists():
        openvino_files.write_float(_setup(data).builder.float_model, source)
    openvino_files.write_compressed(source, kind, _windows(data, "calibration"), file)
