"""The kinds of layer that autoq quantizes."""

from torch import nn

from autoq.quant.layers.attention import MultiheadAttention
from autoq.quant.layers.base import LayerHandler
from autoq.quant.layers.embedding import EmbeddingHandler
from autoq.quant.layers.linear_handler import LinearHandler
from autoq.quant.layers.recurrent import RecurrentHandler
from autoq.quant.layers.registry import register_layer

HANDLERS: list[LayerHandler] = [LinearHandler(), EmbeddingHandler(), RecurrentHandler()]

register_layer(nn.MultiheadAttention, MultiheadAttention)
