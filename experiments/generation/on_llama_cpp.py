"""llama.cpp, on a file that is written here from the float model."""

import ctypes
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

KINDS = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}


def _write_float(model: Any, file: Path) -> None:
    """With no vocabulary, since it is given token ids. So its size is that of its weights, as autoq's is."""
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and transformers the two halves
            weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    def __init__(self, model: Any, kind: str, folder: Path) -> None:
        source, file = folder / "float.gguf", folder / f"{kind}.gguf"
        if not source.exists():
            _write_float(model, source)
        if not file.exists():
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = KINDS[kind]
            assert not llama_cpp.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(settings))
        self.bytes, self._vocabulary = file.stat().st_size, model.config.vocab_size
        self._model = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = 256, *[torch.get_num_threads()] * 2
        self._context, self._batch = (
            llama_cpp.llama_init_from_model(self._model, settings),
            llama_cpp.llama_batch_init(256, 0, 1),
        )

    def _run(self, ids: list[int], start: int, every: bool = False) -> np.ndarray:
        batch = self._batch
        if not start:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        batch.n_tokens = len(ids)
        for place, token in enumerate(ids):
            batch.token[place], batch.pos[place], batch.n_seq_id[place] = token, start + place, 1
            batch.seq_id[place][0], batch.logits[place] = 0, every or place == len(ids) - 1
        assert not llama_cpp.llama_decode(self._context, batch)
        shape = len(ids) if every else 1, self._vocabulary
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)

    def logits(self, ids: Tensor) -> Tensor:
        return torch.tensor(self._run(ids.tolist(), 0, True))

    def generate(self, prompt: Tensor, count: int) -> None:
        token = int(self._run(prompt.tolist(), 0).argmax())
        for place in range(len(prompt), len(prompt) + count - 1):
            token = int(self._run([token], place).argmax())
