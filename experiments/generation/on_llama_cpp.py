"""A worker for llama.cpp, through its C interface."""

import ctypes
import logging
import re
from functools import cache
from pathlib import Path

import llama_cpp
import numpy as np

from experiments.generation.sessions import Sessions, SteppedSession, Variant

logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
llama_cpp.llama_backend_init()


def quantize(source: Path, kind: str, importance: Path, file: Path, threads: int) -> None:
    """llama.cpp chooses each tensor's type, as `llama-quantize` would."""
    means = dict(np.load(importance))
    entries = (llama_cpp.llama_model_imatrix_data * (len(means) + 1))()  # one without a name ends the list
    for entry, (name, values) in zip(entries, means.items(), strict=False):
        entry.name, entry.size = name.encode(), values.size
        entry.data = values.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    settings.imatrix, settings.nthread = entries, threads
    if llama_cpp.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not write {file}")


@cache
def _model(file: Path, repack: bool) -> int:
    settings = llama_cpp.llama_model_default_params()
    settings.use_extra_bufts = repack
    if not (model := llama_cpp.llama_model_load_from_file(bytes(file), settings)):
        raise RuntimeError(f"llama.cpp could not load {file}")
    return model


class OnLlamaCpp(SteppedSession):
    warms_each_length = False

    def __init__(self, variant: Variant) -> None:
        chosen = {"repack": True, "flash_attention": False, "cache": "f16"} | dict(variant.settings)
        model = _model(variant.file, chosen["repack"])
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = variant.context
        settings.n_threads = settings.n_threads_batch = variant.threads
        settings.flash_attn_type = int(chosen["flash_attention"])
        settings.type_k = settings.type_v = getattr(llama_cpp, f"GGML_TYPE_{chosen['cache'].upper()}")
        if not (context := llama_cpp.llama_init_from_model(model, settings)):
            raise RuntimeError(f"llama.cpp refused the settings {chosen}")
        self._context, self._cache = context, llama_cpp.llama_get_memory(context)
        self._batch = llama_cpp.llama_batch_init(variant.context, 0, 1)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def run(self, ids: list[int], start: int, every_logit: bool = False) -> np.ndarray:
        batch = self._batch
        if not start:
            llama_cpp.llama_memory_clear(self._cache, False)
        batch.n_tokens = len(ids)
        for place, token in enumerate(ids):
            batch.token[place], batch.pos[place] = token, start + place
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
            batch.logits[place] = every_logit or place == len(ids) - 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        shape = len(ids) if every_logit else 1, self._vocabulary
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)

    def rewind(self, prompt: list[int]) -> None:
        llama_cpp.llama_memory_seq_rm(self._cache, 0, len(prompt), -1)


def instructions() -> list[str]:
    """Those that this build uses, by llama.cpp's names."""
    return re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode())


def describe() -> str:
    return f"llama-cpp-python {llama_cpp.__version__} ({', '.join(instructions())})"


sessions = Sessions(OnLlamaCpp)
