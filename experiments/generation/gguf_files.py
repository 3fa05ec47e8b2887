"""What llama.cpp quantizes from: the float model as a GGUF file, and its importance matrix."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor, nn


def _gguf_name(model: Any, parameter: str) -> str:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return names.get_name(parameter, [".weight"])


def write_float(model: Any, file: Path) -> None:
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
    for name, weight in model.named_parameters():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and transformers the two halves
            weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(_gguf_name(model, name), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.no_grad()
def write_importance(model: Any, windows: np.ndarray, file: Path) -> None:
    """The mean square of each input of each block's matrices, which is what `llama-imatrix` gathers.

    That program reads text and cuts its own windows, so it could not be given the very same ones.
    """
    layers = {layer: name for name, layer in model.model.named_modules(prefix="model") if isinstance(layer, nn.Linear)}
    squares = {layer: torch.zeros(layer.in_features) for layer in layers}

    def gather(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        squares[layer] += inputs[0].square().sum((0, 1))

    hooks = [layer.register_forward_pre_hook(gather) for layer in layers]
    for batch in torch.from_numpy(windows).split(4):
        model.model(batch, use_cache=False)
    for hook in hooks:
        hook.remove()
    means = {
        _gguf_name(model, f"{name}.weight"): squares[layer].numpy() / windows.size for layer, name in layers.items()
    }
    np.savez(file, **means)
