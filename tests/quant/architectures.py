"""Tiny transformers architectures. Each is a function for a model with random weights, and one for its batches."""

import torch
import transformers as hf

SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {
    "vocab_size": 100,
    "max_position_embeddings": 64,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 12}
WINDOWED = GROUPED | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
STATE_SPACE = {"vocab_size": 100, "hidden_size": 48, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 24}
STATE_SPACE |= {"state_size": 8, "n_groups": 2, "chunk_size": 8, "use_cache": False}
PATCHES = SIZES | {"image_size": 32, "patch_size": 8}
TWO_STACKS = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 80, "decoder_ffn_dim": 80}
TWO_STACKS |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "vocab_size": 100}
TWO_STACKS |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0}


def text(rows, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    return {"input_ids": torch.randint(3, 100, (rows, length)).masked_fill(~mask, 1), "attention_mask": mask.long()}


def pairs(rows, length):
    return text(rows, length) | {"decoder_input_ids": torch.randint(3, 100, (rows, length + 2))}


def images(rows, length):
    return {"pixel_values": torch.randn(rows, 3, 32, 32)}


def any_images(rows, length):
    return {"pixel_values": torch.randn(rows, 3, 32 + length, 32 + 2 * length)}


def sound(rows, length):
    return {"input_values": torch.randn(rows, 200 + 30 * length)}


def spectrograms(rows, length):
    return {"input_features": torch.randn(rows, 8, 40), "decoder_input_ids": torch.randint(3, 100, (rows, length))}


_CLASSIFIER, _CAUSAL, _VISION = "ForSequenceClassification", "ForCausalLM", "ForImageClassification"
_TABLE = {
    "bert": (_CLASSIFIER, text, TEXT),
    "distilbert": (_CLASSIFIER, text, TEXT | {"hidden_dim": 80}),
    "roberta": (_CLASSIFIER, text, TEXT),
    "xlm-roberta": ("ForTokenClassification", text, TEXT),
    "albert": ("ForQuestionAnswering", text, TEXT | {"embedding_size": 16}),
    "electra": (_CLASSIFIER, text, TEXT | {"embedding_size": 16}),
    "mpnet": ("", text, TEXT),
    "deberta-v2": (_CLASSIFIER, text, TEXT | {"pooler_hidden_size": 48}),
    "modernbert": (_CLASSIFIER, text, TEXT | {"cls_token_id": 0, "sep_token_id": 2, "local_attention": 8}),
    "gpt2": (_CAUSAL, text, TEXT),
    "llama": (_CAUSAL, text, GROUPED),
    "mistral": (_CAUSAL, text, GROUPED | {"sliding_window": None}),
    "qwen2": (_CAUSAL, text, GROUPED),
    "qwen3": (_CAUSAL, text, GROUPED),
    "gemma": (_CAUSAL, text, GROUPED),
    "gemma3_text": (_CAUSAL, text, WINDOWED | {"query_pre_attn_scalar": 16}),
    "exaone4": (_CAUSAL, text, WINDOWED),
    "phi": (_CAUSAL, text, TEXT),
    "phi3": (_CAUSAL, text, GROUPED | {"sliding_window": 6, "original_max_position_embeddings": 64}),
    "mamba2": (_CAUSAL, text, STATE_SPACE),
    "gpt_neox": (_CAUSAL, text, TEXT | {"rotary_pct": 0.5}),
    "opt": (_CAUSAL, text, TEXT | {"ffn_dim": 80, "word_embed_proj_dim": 48}),
    "falcon": (_CAUSAL, text, TEXT),
    "mixtral": (_CAUSAL, text, GROUPED | {"num_local_experts": 4}),
    "t5": (
        "ForSeq2SeqLM",
        pairs,
        {"vocab_size": 100, "d_model": 48, "d_kv": 12, "d_ff": 80, "num_layers": 1, "num_heads": 4},
    ),
    "bart": ("ForSeq2SeqLM", pairs, TWO_STACKS | {"max_position_embeddings": 64}),
    "whisper": (
        "ForSpeechSeq2Seq",
        spectrograms,
        TWO_STACKS | {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 64},
    ),
    "wav2vec2": (
        "ForCTC",
        sound,
        SIZES
        | {
            "conv_dim": [16, 16],
            "conv_kernel": [10, 3],
            "conv_stride": [5, 2],
            "num_conv_pos_embeddings": 8,
            "num_conv_pos_embedding_groups": 4,
        },
    ),
    "vit": (_VISION, images, PATCHES),
    "deit": ("", images, PATCHES),
    "dinov2": (_VISION, images, PATCHES),
    "clip_vision_model": ("", images, PATCHES),
    "swin": (
        _VISION,
        images,
        {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "resnet": (_VISION, any_images, {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2]}),
    "mobilenet_v2": (_VISION, any_images, {"depth_multiplier": 0.25, "tf_padding": False}),
    "convnext": (
        _VISION,
        any_images,
        {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_scale_init_value": 0.5},
    ),
}
NAMES = list(_TABLE)
DECODERS = [name for name in NAMES if _TABLE[name][0] in (_CAUSAL, "ForSeq2SeqLM", "ForSpeechSeq2Seq")]


def architecture(name, **settings):
    head, batch, sizes = _TABLE[name]
    model = getattr(hf, f"AutoModel{head}").from_config(hf.AutoConfig.for_model(name, **sizes), **settings)
    with torch.no_grad():
        for module in model.modules():  # or norms would be identities, and deep convolutions' outputs would vanish
            for parameter in module.parameters(recurse=False) if "Norm" in type(module).__name__ else ():
                parameter += 0.2 * torch.randn_like(parameter)
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = None
        if batch is any_images:
            model.train()(**batch(16, 3))
    return model.eval(), batch
