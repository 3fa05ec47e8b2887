"""On the ONNX runtimes, input that torch refuses is refused too, and later calls are none the worse for it."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autoq
from autoq import runtimes
from autoq.measure.latency import threads
from autoq.models.caller import Caller
from autoq.quant.builder import Builder

pytestmark = pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
ROWS = {"words": 50, "kinds": 20, "places": 10}


class Tables(nn.Module):
    """Looks up in a layer, in a parameter, and by indexing."""

    def __init__(self):
        super().__init__()
        self.layer, self.out = nn.Embedding(50, 16), nn.Linear(16, 16)
        self.plain, self.indexed = nn.Parameter(torch.randn(20, 16)), nn.Parameter(torch.randn(10, 16))

    def forward(self, words, kinds, places, picks=None):
        summed = self.layer(words) + F.embedding(kinds, self.plain) + self.indexed[places]
        return self.out(summed) + summed[torch.arange(len(words))[:, None], picks]


def batch(**changes):
    ids = torch.tensor([[1, 2, 3], [4, 5, 9]])
    given = {"words": ids, "kinds": ids.int(), "places": ids, "picks": ids % 3}
    return given | {name: given[name].masked_fill(ids == 9, value) for name, value in changes.items()}


@cache
def builder():
    made = Builder(Tables().eval(), Caller())
    made.calibrate([batch()], [])
    return made


@cache
@torch.no_grad()
def built(runtime, mode):
    started = runtimes.runtime_class(runtime)(builder())
    started.start([batch()], batch())
    return started.build(builder().expand(autoq.Choice(mode)))


@pytest.fixture(autouse=True, params=[1, 2])
def _on_threads(request):
    with threads(request.param):
        yield


@pytest.mark.parametrize("mode", ["skip", "dynamic"])
def test_an_id_outside_a_table_is_an_error(runtime, mode):
    model = built(runtime, mode)
    expected = model(**batch())
    for name, bad in ("words", 50), ("words", 50), ("words", -1), ("kinds", 20), ("kinds", -1), ("places", 10):
        with pytest.raises(IndexError, match=f"table of {ROWS[name]} rows"):
            model(**batch(**{name: bad}))
    assert torch.equal(model(**batch()), expected)
    last = batch(words=49, kinds=19, places=-1)
    torch.testing.assert_close(model(**last), builder().float_model(**last), atol=0.1, rtol=0)


def test_a_call_that_the_runtime_fails_does_not_fail_the_next(runtime):
    model = built(runtime, "skip")
    with pytest.raises(Exception, match="GatherND"):
        model(**batch(picks=7))
    torch.testing.assert_close(model(**batch()), builder().float_model(**batch()))


def test_a_missing_or_wrong_argument_is_named(runtime):
    model, ids = built(runtime, "skip"), batch()["words"]
    for args, kwargs, message in [
        ((ids, ids, ids), {"picks": None}, "picks is missing or None"),
        ((ids, None, ids, ids), {}, "kinds is missing or None"),
        ((ids, ids, [1], ids), {}, "places is a list"),
        ((ids, ids, ids), {"words": ids}, "words twice"),
        ((ids, ids, ids), {"mask": ids}, "given mask"),
    ]:
        with pytest.raises(TypeError, match=message):
            model(*args, **kwargs)
    assert torch.equal(model(*batch().values(), None, other=None), model(**batch()))
