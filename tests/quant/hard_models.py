"""Models of the kinds that break quantizers. A case is a model, a maker of batches, and layers that must be int8."""

from dataclasses import dataclass

import small
import torch
import transformers as hf
from quant.programs import Around
from torch import nn
from torch.ao.quantization import DeQuantStub, QuantStub
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from transformers.pytorch_utils import Conv1D

import autoq

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def rows(*shape):
    return lambda n: torch.randn(n, *shape)


@case
def bert():
    return small.bert(2), lambda n: small.tokens(n, 6 + n), ["bert.encoder.layer.1.attention.self.query", "classifier"]


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.position = nn.Embedding(10_000, 128), nn.Embedding(64, 128)
        self.quant, self.dequant = QuantStub(), DeQuantStub()
        self.encoder, self.head = nn.TransformerEncoderLayer(128, 8, 512, batch_first=True), nn.Linear(128, 50)

    def forward(self, ids):
        x = self.quant(self.token(ids) + self.position(torch.arange(ids.shape[1])))
        return self.dequant(
            self.head(self.encoder(x, nn.Transformer.generate_square_subsequent_mask(ids.shape[1]), is_causal=True))
        )


@case
def encoder_layer_with_stubs():
    names = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj", "linear1", "linear2"]
    return Causal(), lambda n: torch.randint(10_000, (n, 12)), [f"encoder.{name}" for name in names]


@case
def multihead_attention():
    def batch(n):
        return (torch.randn(5, n, 32), torch.randn(7, n, 16), torch.randn(7, n, 24)), None

    return (
        nn.MultiheadAttention(32, 4, kdim=16, vdim=24, add_bias_kv=True, add_zero_attn=True),
        batch,
        ["k_proj", "out_proj"],
    )


@case
def encoder_with_padding():
    def batch(n):
        return {"src": torch.randn(n, 9, 32), "src_key_padding_mask": torch.arange(9) >= torch.randint(4, 9, (n, 1))}

    return (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2),
        batch,
        ["layers.1.self_attn.v_proj", "layers.0.linear1"],
    )


@case
def decoder_layer():
    return (
        nn.TransformerDecoderLayer(32, 4, 64),
        lambda n: ((torch.randn(5, n, 32), torch.randn(8, n, 32)), None),
        ["multihead_attn.k_proj", "linear2"],
    )


@case
def embedding_beside_linear():
    model = Around(
        lambda m, ids, x: (m.table(ids), m.fc(x)), table=nn.Embedding(500, 64, padding_idx=0), fc=nn.Linear(8, 8)
    )
    return (
        model,
        lambda n: ((torch.randint(500, (n, 3, 8), dtype=torch.int32)[..., ::2], torch.randn(n, 8)), None),
        ["table", "fc"],
    )


@case
def embedding_bag():
    return (
        nn.EmbeddingBag(50, 16, padding_idx=3),
        lambda n: ((torch.randint(10, (4 * n,)), torch.arange(n) * 3), None),
        [""],
    )


@dataclass
class Padded:
    pixels: torch.Tensor
    mask: torch.Tensor


@case
def detr():
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], out_features=["stage2"])
    sizes = {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = hf.DetrConfig(
        backbone_config=backbone, d_model=32, encoder_layers=1, decoder_layers=1, num_queries=5, **sizes
    )

    def run(m, given):
        found = m.detr(given.pixels, given.mask)
        return {"logits": found.logits, "boxes": found.pred_boxes}

    model = Around(run, detr=hf.DetrForObjectDetection(config))
    return (
        model,
        lambda n: Padded(torch.randn(n, 3, 32, 32), torch.ones(n, 32, 32)),
        ["detr.model.input_projection", "detr.class_labels_classifier"],
    )


@case
def gpt2_with_tied_head():
    config = hf.GPT2Config(
        vocab_size=100, n_embd=32, n_layer=1, n_head=2, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    return (
        hf.GPT2LMHeadModel(config),
        lambda n: {"input_ids": torch.randint(100, (n, 9))},
        ["transformer.h.0.attn.c_attn", "transformer.wte", "lm_head"],
    )


@case
def conv1d_of_gpt2():
    return nn.Sequential(Conv1D(24, 16)), rows(16), ["0"]


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(16, 8))

    def forward(self, x):
        return x @ self.matrix


def dense_as_linear(dense):
    linear = nn.Linear(16, 8, bias=False)
    linear.weight = nn.Parameter(dense.matrix.T)
    return linear


autoq.register_layer(Dense, dense_as_linear)


@case
def registered_type():
    return nn.Sequential(Dense(), nn.Tanh()), rows(16), ["0"]


class Tagged(nn.Linear):
    gain = 2.0

    def __init__(self):
        super().__init__(16, 16)
        self.shift = 0.5


@case
def subclass_with_attributes():
    return Around(lambda m, x: m.fc(x) * m.fc.gain + m.fc.shift, fc=Tagged()), rows(16), ["fc"]


@case
def shared_layer():
    fc = nn.Linear(16, 16)
    return Around(lambda m, x: m.alias(m.fc(x) * 10), fc=fc, alias=fc), rows(16), ["fc"]


@case
def t5():
    config = hf.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, use_cache=False)

    def batch(n):
        return {"input_ids": torch.randint(100, (n, 7)), "decoder_input_ids": torch.randint(100, (n, 5))}

    return hf.T5ForConditionalGeneration(config), batch, ["encoder.block.0.layer.1.DenseReluDense.wo"]


@case
def parametrizations():
    model = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
        nn.utils.weight_norm(nn.Linear(16, 16)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
    )
    model[1].weight_g.data *= 3
    return model, rows(16), ["0", "1", "2"]


@case
def single_linear():
    return nn.Linear(16, 8), rows(3, 16), [""]


def _in_place(m, x):
    y = m.first(x)
    z = m.second(y)
    y += 3 * x
    return m.relu(m.third(y)) + z


@case
def in_place_operations():
    parts = {name: nn.Linear(16, 16) for name in ("first", "second", "third")}
    return Around(_in_place, relu=nn.ReLU(inplace=True), **parts), rows(16), list(parts)


@case
def bf16_weights():
    return small.mlp().bfloat16(), lambda n: torch.randn(n, 16).bfloat16(), ["0", "4"]


@case
def convolutions():
    def run(m, x):
        return m.one(x[..., 0, 0]), m.two(x[..., 0]), m.same(x[..., 0]), m.three(x), m.one(x[0, ..., 0, 0])

    parts = {
        "one": nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, padding_mode="circular"),
        "two": nn.Conv2d(4, 6, 3, groups=2, padding=1, padding_mode="reflect"),
        "same": nn.Conv2d(4, 6, (2, 4), padding="same"),
        "three": nn.Conv3d(4, 4, 2, stride=(1, 2, 1), padding=1),
    }
    return Around(run, **parts), rows(4, 8, 7, 5), list(parts)


@case
def narrow_depthwise():
    return nn.Conv2d(72, 72, 5, stride=2, padding=2, groups=72), rows(72, 7, 1), [""]


class Viewed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 8, 3), nn.Linear(8 * 16, 4)

    def forward(self, x):
        return self.fc(torch.relu(self.conv(x)).view(x.shape[0], -1))


@case
def convolution_then_view():
    return Viewed(), rows(3, 6, 6), ["conv", "fc"]


@case
def residual_network():
    return small.resnet(), rows(3, 12, 12), ["0", "5.second"]


def _packed(m, x):
    m.rnn.flatten_parameters()
    lengths = torch.arange(len(x)) % 4 + 2
    output, state = m.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(output)[0], state


@case
def packed_lstm():
    return Around(_packed, rnn=nn.LSTM(8, 16, 2, bidirectional=True, proj_size=12)), rows(6, 8), ["rnn"]


@case
def gru_with_a_state():
    gru = nn.GRU(8, 16, 2, batch_first=True, bidirectional=True)
    return gru, lambda n: ((torch.randn(n, 6, 8), torch.randn(4, n, 16)), None), [""]
