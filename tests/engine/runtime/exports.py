"""Small models that between them use most kinds of job, and their exports."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import autoq
from autoq.capture.executor import stored_weights
from autoq.engine.program.folder import Branch, write_folder
from autoq.quant.kernels.engine import engine

VOCABULARY, POSITIONS = 20, 12


class Encoder(nn.Module):
    """Its sizes are no multiples of a tile's, and it skips padding."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, 40), nn.Embedding(POSITIONS, 40)
        self.qkv, self.up, self.down = nn.Linear(40, 120), nn.Linear(40, 70), nn.Linear(70, 40)
        self.norm = nn.LayerNorm(40)

    def forward(self, ids, mask):
        batch, tokens = ids.shape
        if tokens > POSITIONS:
            raise ValueError("too long")
        x = self.words(ids) + self.positions(torch.arange(tokens))
        q, k, v = self.qkv(self.norm(x)).view(batch, tokens, 3, 2, 20).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, (mask != 0)[:, None, None, :])
        x = x + y.transpose(1, 2).reshape(batch, tokens, 40)
        return (x + self.down(F.gelu(self.up(x))))[:, 0]


class Convolutional(nn.Module):
    """Its first output has its channels last in memory."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 10, 3, padding=1), nn.BatchNorm2d(10)
        self.depthwise, self.mix = nn.Conv2d(10, 10, 3, padding=1, groups=10), nn.Conv2d(10, 10, 1)
        self.slopes, self.head = nn.PReLU(10), nn.Linear(10, 4)

    def forward(self, image):
        x = F.max_pool2d(self.norm(self.stem(image)).relu(), 3, 2, 1)
        x = x + self.mix(self.slopes(self.depthwise(x)))
        return x, self.head(x.mean((2, 3)))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 10, 3, padding=1), nn.GroupNorm(2, 10)
        self.grouped, self.mix = nn.Conv2d(10, 6, 3, padding=2, dilation=2, groups=2), nn.Conv2d(16, 5, 1)

    def forward(self, image):
        x = self.stem(image)
        joined = torch.cat([self.grouped(x).relu(), self.norm(x)], 1)
        wide = F.interpolate(joined, scale_factor=2, mode="bilinear")
        return self.mix(wide), F.adaptive_avg_pool2d(F.pad(x, (1, 1, 1, 1), mode="reflect"), 3)


class Arithmetic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x, ids):
        y = self.layer(x)
        scores = (y @ y.transpose(1, 2)).log_softmax(-1).flip(1)
        picked = y.gather(2, (ids % 8)[..., None]).exp()
        heads = y.unflatten(2, (2, 4)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return scores, picked, attended, y.argmax(-1), ids.cumsum(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 6, batch_first=True, bidirectional=True, proj_size=4)
        self.gru = nn.GRU(8, 5, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.masked, self.whole = nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, x, mask):
        return self.whole(x) if mask.all() else self.masked(x * mask[..., None])


def text(batch=2, tokens=5):
    mask = (torch.arange(tokens) < torch.randint(1, tokens + 1, (batch, 1))).long()
    return {"ids": torch.randint(VOCABULARY, (batch, tokens)), "mask": mask}


def images(batch=2, height=7, width=6):
    return {"image": torch.randn(batch, 3, height, width)}


def sequences(batch=2, tokens=5):
    return {"x": torch.randn(batch, tokens, 8)}


def masked(last, batch=2, tokens=5):
    mask = torch.ones(batch, tokens, dtype=torch.int64)
    mask[:, -1] = last
    return sequences(batch, tokens) | {"mask": mask}


def arrays(inputs):
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def outputs_of(model, inputs):
    with torch.no_grad():
        result = model(**inputs)
    return list(result) if isinstance(result, tuple) else [result]


class Export(NamedTuple):
    folder: Path
    model: nn.Module  # quantized
    branches: list[Branch]
    names: tuple[list[str], list[str]]  # of the inputs and the outputs


STATIC, BY_TOKEN = autoq.Choice("static"), autoq.Choice("dynamic", per_token=True)
FOUR_BITS = {"weight_bits": 4, "group_size": 32}
# Each one's class, choice and a maker of inputs for each of its programs.
CASES = {
    "encoder": (Encoder, STATIC, text),
    "four_bits": (Encoder, autoq.Choice("dynamic", per_token=True, **FOUR_BITS), text),
    "five_bits": (Encoder, autoq.Choice("dynamic", per_token=True, weight_bits=5, group_size=32), text),
    "four_bit_weights": (Encoder, autoq.Choice("weight_only", **FOUR_BITS), text),
    "convolutional": (Convolutional, STATIC, images),
    "dynamic": (Convolutional, autoq.Choice("dynamic"), images),
    "weight_only": (Convolutional, autoq.Choice("weight_only"), images),
    "decoder": (Decoder, BY_TOKEN, images),
    "static_decoder": (Decoder, STATIC, images),
    "arithmetic": (Arithmetic, BY_TOKEN, lambda *sizes: sequences(*sizes) | {"ids": text(*sizes)["ids"]}),
    "recurrent": (Recurrent, BY_TOKEN, sequences),
    "branching": (Branching, BY_TOKEN, partial(masked, 0), partial(masked, 1)),
}


def export(root, name):
    kind, choice, *makers = CASES[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        batches = [make() for make in makers]
        model = autoq.quantize(kind().eval(), choice, batches)
    branches = []
    for batch in batches:
        count = len(outputs_of(model, batch))
        executor = model.forward.last
        assert not isinstance(executor, str), executor
        branches.append(Branch(executor.program, stored_weights(executor)))
    names = list(batches[0]), [f"y{number}" for number in range(count)]
    (root / name).mkdir()
    write_folder(root / name, branches, *names, engine().name, notes="für später")
    return Export(root / name, model, branches, names)
