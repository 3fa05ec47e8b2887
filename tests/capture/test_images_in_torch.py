"""Without native code, torch runs the operations that capture recorded for images."""

import torch
from quant.native.engines import using
from quant.native.test_images import RESAMPLINGS
from quant.native.test_jobs import in_float
from torch.nn import functional as F


@torch.no_grad()
def test_each_is_the_call_that_it_came_from():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 6, 9, 11), torch.randn(6)
    functions = [
        *RESAMPLINGS[2],
        lambda x: F.max_pool2d(x[0], 3, 2, 1, ceil_mode=True),
        lambda x: F.group_norm(x, 2, weight),
        lambda x: F.prelu(x, weight),
        lambda x: F.softplus(x, 2.0, 1.0),
    ]
    with using(None):
        model = in_float(lambda _, x: [function(x) for function in functions])
        results = model(x)
        assert not model.forward.last.program.native_calls
    torch.testing.assert_close(results, [function(x) for function in functions])
