"""A quantized model can be copied, sent, fed and differentiated as the float model can."""

import contextvars
import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from quant.programs import Around, variants_of
from torch import nn
from torch.autograd import forward_ad

import autoq
from autoq.models.batches import relative_error

DYNAMIC = autoq.Choice("dynamic")
SMOOTHED = autoq.Choice("static", smooth=0.5)
FOUR_BITS = autoq.Choice("dynamic", weight_bits=4)


class Residual(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.gain = layer, 4.0

    def forward(self, x):
        return x + self.gain * self.layer(x).relu_()


def _linear():
    return Residual(nn.Linear(16, 16)).eval(), torch.randn(32, 16)


def _convolution():
    return Residual(nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")).eval(), torch.randn(2, 8, 6, 6)


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_runs_its_own_attributes_and_is_fused(copier):
    model, x = _linear()
    original = autoq.quantize(model, DYNAMIC)
    before, twin = original(x), copier(copier(original))
    twin.gain = 0.0
    assert twin(x).equal(x) and original(x).equal(before)
    assert type(twin) is Residual and variants_of(twin) == 1


@torch.no_grad()
def test_every_tensor_that_goes_to_another_process_outlives_the_pickling():
    """A spawned worker gets a tensor as a file descriptor, which is closed with the tensor."""
    quantized, sent = autoq.quantize(_linear()[0], DYNAMIC), []

    class Recording(ForkingPickler):
        def persistent_id(self, value):
            if isinstance(value, torch.Tensor):
                sent.append(value)
                return len(sent)
            return None

    with open("model.pickle", "wb") as file:
        Recording(file).dump(quantized)
    assert sent and set(map(id, sent)) <= set(map(id, [*quantized.parameters(), *quantized.buffers()]))


class Scan(torch.Tensor):
    pass


@pytest.mark.parametrize("make", [_linear, _convolution])
@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
@torch.no_grad()
def test_a_subclass_of_tensor_goes_in_and_comes_out(make, mode):
    model, x = make()
    quantized = autoq.quantize(model, autoq.Choice(mode), [x])
    found = quantized.layer(x.as_subclass(Scan))
    assert type(found) is Scan and found.equal(quantized.layer(x))
    assert relative_error(quantized(x.as_subclass(Scan)), model(x)) < 0.05


def test_an_input_that_is_smaller_than_the_kernel_raises():
    quantized = autoq.quantize(nn.Conv2d(8, 16, 2, groups=2), DYNAMIC)
    with pytest.raises(RuntimeError, match="smaller than the kernel"):
        quantized(torch.randn(2, 8, 1, 35))
    padded = autoq.quantize(nn.Conv2d(8, 16, 3, padding=1), DYNAMIC, fuse=False)
    assert padded(torch.randn(2, 8, 1, 1)).shape == (2, 16, 1, 1)


def gradients_of(model, x):
    """The first and the second."""
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return first, torch.autograd.grad(first.square().sum(), x)[0]


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("make", [_linear, _convolution])
@pytest.mark.parametrize("choice", [DYNAMIC, SMOOTHED, FOUR_BITS])
def test_a_gradient_has_the_quantized_layers_share(choice, make, fuse):
    model, x = make()
    quantized = autoq.quantize(model, choice, [x], fuse=fuse)
    for found, expected in zip(gradients_of(quantized, x), gradients_of(model, x), strict=True):
        assert relative_error(found, expected) < (0.3 if choice.weight_bits == 4 else 0.1)


def test_a_compiled_models_gradient_has_it_too():
    model, x = _linear()
    compiled = torch.compile(autoq.quantize(model, DYNAMIC), backend="aot_eager")
    found, expected = (torch.autograd.grad(run(x.requires_grad_()).sum(), x)[0] for run in (compiled, model))
    assert relative_error(found, expected) < 0.1


@torch.no_grad()
def test_code_that_makes_a_module_is_fused_in_a_process_that_has_compiled():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    model = autoq.quantize(Around(lambda m, x: nn.ReLU()(m.fc(x)), fc=nn.Linear(8, 8)), DYNAMIC)
    model(torch.randn(2, 8))
    assert variants_of(model) == 1


def test_a_forward_mode_derivative_raises():
    model, x = _linear()
    quantized = autoq.quantize(model, DYNAMIC)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        quantized(forward_ad.make_dual(x, torch.ones_like(x)))


def test_a_parameters_hook_acts_once():
    model = autoq.quantize(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)), {"0": DYNAMIC})
    model[1].bias.register_hook(lambda gradient: 2 * gradient)
    model(torch.randn(5, 8)).sum().backward()
    assert model[1].bias.grad.tolist() == [10, 10]


def _two_outputs(run):
    return autoq.quantize(Around(run, a=nn.Linear(8, 8), b=nn.Linear(8, 8), center=torch.zeros(8)), DYNAMIC)


def test_an_output_that_is_not_used_has_no_share_in_the_gradient():
    model, x = _two_outputs(lambda m, x: (m.a(x), (0 * m.b(x)).sqrt())), torch.randn(2, 8, requires_grad=True)
    model(x)[0].sum().backward()
    torch.testing.assert_close(x.grad, model.a.weight.sum(0).expand(2, 8))
    assert variants_of(model) == 1


def test_the_gradient_by_one_output_has_the_share_of_those_computed_from_it():
    model = _two_outputs(lambda m, x: (hidden := m.a(x), m.b(hidden)))
    hidden, y = model(torch.randn(2, 8, requires_grad=True))
    (found,) = torch.autograd.grad(y.sum() + hidden.sum(), hidden)
    torch.testing.assert_close(found, 1 + model.b.weight.sum(0).expand(2, 8))


def test_backward_raises_if_a_tensor_of_the_model_was_written_since():
    model = _two_outputs(lambda m, x: (m.a(x) - m.center).tanh())
    loss = model(torch.randn(2, 8, requires_grad=True)).sum()
    model.center += 1
    with pytest.raises(RuntimeError, match="changed before backward"):
        loss.backward()


def test_backward_raises_if_what_the_call_read_has_changed():
    gain = contextvars.ContextVar("gain", default=1.0)
    model = autoq.quantize(Around(lambda m, x: m.fc(x) * gain.get(), fc=nn.Linear(8, 8)), DYNAMIC)
    loss = model(torch.randn(2, 8, requires_grad=True)).sum()
    gain.set(3.0)
    with pytest.raises(RuntimeError, match="changed before backward"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize(("trainable", "fast_path"), [(True, True), (False, True), (False, False)])
def test_an_encoders_padding_is_zero_exactly_when_torchs_is(gradients, trainable, fast_path):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).eval().requires_grad_(trainable)
    quantized, x = autoq.quantize(model, DYNAMIC), torch.randn(2, 6, 16)
    padding = torch.arange(6) >= torch.tensor([[6], [3]])
    torch.backends.mha.set_fastpath_enabled(fast_path)
    try:
        with torch.set_grad_enabled(gradients):
            found, expected = (run(x, src_key_padding_mask=padding) for run in (quantized, model))
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    assert relative_error(found, expected) < 0.05
    assert variants_of(quantized) == 1
