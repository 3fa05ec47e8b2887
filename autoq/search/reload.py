"""Checks that the model which is handed over comes back from disk as it is."""

import math
import tempfile

import torch
from torch import nn

from autoq.errors import InputError
from autoq.models.batches import tensors_in
from autoq.models.copies import hollow
from autoq.search.setup import Setup
from autoq.storage.saving import load, save


@torch.no_grad()
def check_reload(setup: Setup, model: nn.Module) -> None:
    """It is loaded into an architecture of NaN, so that whatever the folder lacks shows."""
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder)
        loaded = load(folder, hollow(setup.builder.untouched))
    for batch in setup.workload.example, setup.splits.first:
        outputs = []
        for candidate in model, loaded:
            torch.default_generator.manual_seed(0)  # some models sample even in eval mode
            outputs.append(setup.caller(candidate, batch))
        pairs = list(zip(*map(tensors_in, outputs), strict=True))
        same = all(a.shape == b.shape and a.nan_to_num(math.pi).equal(b.nan_to_num(math.pi)) for a, b in pairs)
        if not same or (not pairs and repr(outputs[0]) != repr(outputs[1])):
            raise InputError(
                "the saved model does not give the tuned model's outputs, so it is not delivered. If the model keeps "
                "state outside its tensors, give it get_extra_state and set_extra_state"
            )
