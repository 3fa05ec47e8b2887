"""The kinds of layer that autoq quantizes."""

from torch import nn

from autoq.quant.layers.attention import MultiheadAttention
from autoq.quant.layers.base import Family
from autoq.quant.layers.embedding import Embeddings
from autoq.quant.layers.linear import Products
from autoq.quant.layers.recurrent import Recurrent
from autoq.quant.layers.registry import register_layer

FAMILIES: list[Family] = [Products(), Embeddings(), Recurrent()]

register_layer(nn.MultiheadAttention, MultiheadAttention)
