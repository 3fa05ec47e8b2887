"""Models moved to a GPU. test_kernels.py holds the CUDA kernel to the same contract as the others."""

import pytest
import small
import torch
from quant.hard_models import CASES
from torch import nn
from torch.utils._pytree import tree_map_only

import autoq
from autoq.quant.batches import Caller, tensors_in
from autoq.quant.codes import Encoder
from autoq.quant.kernels import KERNELS
from autoq.quant.survey import relative_error

pytestmark = pytest.mark.skipif(bool(why := KERNELS["cuda"].why_missing()), reason=str(why))


def moved(value, *to):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(*to), value)


@pytest.mark.parametrize("width", [1, 70, 5000])
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(("top", "symmetric", "smooth"), [(255, False, False), (127, True, True)])
def test_the_gpu_gives_the_cpus_codes(width, per_token, top, symmetric, smooth):
    x, factor = torch.randn(9, width) * 5, torch.rand(width) if smooth else None
    expected = Encoder(top, symmetric, per_token, factor)(x)
    found = Encoder(top, symmetric, per_token, moved(factor, "cuda"))(x.cuda())
    assert torch.equal(found.zero.cpu(), expected.zero)
    torch.testing.assert_close(found.scale.cpu(), expected.scale)
    assert torch.equal(found.values.cpu().int() + 128, expected.values.int())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_a_model_moves_there_and_back(name):
    model, batch, _ = CASES[name]()
    example, call = batch(4), Caller()
    quantized = autoq.quantize(model, autoq.Choice(), [batch(8)])
    with torch.no_grad():
        expected = call(quantized, example)
        try:
            call(model.cuda(), moved(example, "cuda"))
        except RuntimeError:
            pytest.skip("the float model does not run on a GPU")
        found = list(tensors_in(call(quantized.cuda(), moved(example, "cuda"))))
        assert all(tensor.is_cuda for tensor in found)
        assert relative_error(moved(found, "cpu"), expected) < 0.02
        assert relative_error(call(quantized.cpu(), example), expected) == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
@pytest.mark.parametrize("name", ["mlp", "resnet"])
def test_half_precision_runs_as_a_cuda_graph(dtype, mode, name):
    model, x = (small.mlp(), torch.randn(64, 16)) if name == "mlp" else (small.resnet(), torch.randn(8, 3, 12, 12))
    quantized = autoq.quantize(model, autoq.Choice(mode), [x]).to("cuda", dtype)
    held, graph = torch.zeros_like(x, device="cuda", dtype=dtype), torch.cuda.CUDAGraph()
    with torch.no_grad():
        quantized(held)
        with torch.cuda.graph(graph):
            found = quantized(held)
    held.copy_(x)
    graph.replay()
    assert found.dtype == dtype and relative_error(found.cpu(), model(x)) < 0.05


def test_a_model_saved_from_the_gpu_loads_on_the_cpu():
    x = torch.randn(64, 16)
    quantized = autoq.quantize(small.mlp(), autoq.Choice("static"), [x])
    expected = quantized(x)
    autoq.save(quantized.cuda(), "saved")
    assert torch.equal(autoq.load("saved", small.mlp())(x), expected)
    with pytest.raises(RuntimeError, match="on cuda:0, got shape"):
        quantized(x)


def test_a_layer_with_no_fast_gpu_kernel_says_so():
    quantized = autoq.quantize(nn.Conv2d(4, 4, 3, groups=2), autoq.Choice("dynamic"))
    with pytest.warns(UserWarning, match="grouped convolutions"):
        quantized.cuda()
