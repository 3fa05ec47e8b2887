"""Finds the layer at which a graph parts from its model."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from autoq.models.batches import relative_error
from autoq.runtimes.onnx.graph import Graph


def first_wrong_input(graph: Graph, found: Mapping[str, np.ndarray], inputs: Mapping[str, list[Tensor]]) -> str | None:
    """The first layer that the float graph gives another input than the model does. `inputs` has one for each call."""
    calls = {layer: iter(tensors) for layer, tensors in inputs.items()}
    for site in graph.sites:
        expected, given = next(calls[site.layer], None), torch.from_numpy(found[site.input])
        # The shapes differ where the graph drops tokens that nothing reads.
        if expected is not None and expected.shape == given.shape and relative_error(given, expected) > 1e-3:
            return site.layer
    return None


def furthest_layer(graph: Graph, found: Mapping[str, np.ndarray], built: Mapping[str, nn.Module]) -> tuple[str, float]:
    """The layer whose output in the graph is furthest from what torch makes of the same input, and how far.

    Every channel counts alike, since a later layer may scale a small one up.
    """
    errors: dict[str, float] = {}
    for site in graph.sites:
        expected = built[site.layer].forward(torch.from_numpy(found[site.input]))
        given = torch.from_numpy(found[graph.after_relu(site.output)])
        axis = 1 if site.layer in graph.convolutions else -1
        expected, given = (tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis]) for tensor in (expected, given))
        if site.gain is not None and site.shift is not None:
            expected = expected * torch.from_numpy(site.gain) + torch.from_numpy(site.shift)
        sizes = expected.norm(dim=0).clamp(min=1e-30)
        expected = expected.clamp(*graph.clamp_after(site.output))
        error = float(((given - expected).norm(dim=0) / sizes).clamp(max=1).square().mean().sqrt())
        errors[site.layer] = max(error, errors.get(site.layer, 0.0))
    return max(errors.items(), key=lambda pair: pair[1])
