"""Each private name of torch still does what autoq takes it to do."""

import contextlib
import re

import pytest
import torch
from small import ROOT
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.overrides import BaseTorchFunctionMode

from autoq import torch_private


class Listing(torch_private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


def test_no_other_file_names_one():
    private = re.compile(r"(?<![\w\"])torch(\.\w+)*\._[A-Za-z]|\._(version|schema)\b")
    files = [path for path in ROOT.glob("autoq/**/*.py") if private.search(path.read_text())]
    assert files == [ROOT / "autoq/torch_private.py"]


def test_the_namespaces_hold_torchs_operations():
    for function in torch.add, F.gelu, torch.fft.fft, torch.linalg.norm, torch.special.erf:
        assert any(getattr(space, function.__name__, None) is function for space in torch_private.OPERATION_NAMESPACES)
    assert torch.Tensor.add is torch_private.TensorBase.add
    assert torch_private.EXTENSION_FILE.endswith((".so", ".pyd"))


def test_a_dispatch_mode_sees_operators_and_their_declarations():
    x = torch.ones(2)
    with Listing() as listing:
        x.add_(1)
    (operator,) = listing.operators
    first = torch_private.declared_arguments(operator)[0]
    assert first.name == "self" and first.alias_info.is_write


def test_torch_function_can_be_turned_off():
    class Plain(torch.Tensor):
        pass

    class Silent(torch.Tensor):
        __torch_function__ = torch_private.no_torch_function

    x = torch.ones(2).as_subclass(Plain)
    with torch_private.without_torch_function():
        hidden = x + 1
    assert [type(y) for y in (x + 1, hidden, torch.ones(2).as_subclass(Silent) + 1)] == [Plain, *[torch.Tensor] * 2]


def test_a_wrapper_has_a_shape_and_no_values():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args):
            return NotImplemented

    wrapper = torch_private.make_wrapper_subclass(Wrapper, (2, 3), dtype=torch.float16)
    assert (wrapper.shape, wrapper.dtype, wrapper.data_ptr()) == ((2, 3), torch.float16, 0)
    assert torch_private.has_storage(torch.ones(1)) and not torch_private.has_storage(torch.ones(1).to_sparse())


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantized_tensors_are_made_from_their_codes():
    codes = torch.tensor([[3], [5]], dtype=torch.int8)
    assert torch_private.make_per_tensor_quantized(codes, 0.5, 1).dequantize().tolist() == [[1], [2]]
    by_row = torch_private.make_per_channel_quantized(codes, torch.tensor([1.0, 2.0]), torch.tensor([0, 1]), 0)
    assert by_row.dequantize().tolist() == [[3], [8]]


def test_a_write_through_a_view_is_counted():
    x = torch.ones(2)
    x[:1].zero_()
    assert torch_private.version(x) == 1 and torch_private.is_view(x[:1]) and not torch_private.is_view(x)


def test_a_dictionary_gets_a_new_version_from_each_change():
    class Holder:
        pass

    holder = Holder()
    versions = [torch_private.dict_version(vars(holder))]
    for value in range(100):  # often enough for the interpreter to specialize the store
        holder.value = value
        versions.append(torch_private.dict_version(vars(holder)))
    del holder.value
    assert len({*versions, torch_private.dict_version(vars(holder))}) == 102
    assert torch_private.dict_version(vars(holder)) == torch_private.dict_version(vars(holder))


@pytest.mark.parametrize("change", [torch.Tensor.t, torch.Tensor.flatten, torch.Tensor.double])
def test_a_layout_guard_sees_a_change_through_data(change):
    weight = torch.nn.Parameter(torch.ones(4, 4))
    holds = torch_private.layout_guard([weight])
    assert holds(weight) and torch_private.layout_guard([])()
    weight.data = change(weight.data)
    assert not holds(weight)
    holds = torch_private.layout_guard([weight])
    assert not holds(weight.requires_grad_(False))


def test_the_users_of_a_storage_are_counted():
    x = torch.ones(2)
    alone = torch_private.storage_users(x)
    view = x[1:]
    assert torch_private.storage_users(view) == alone + 1


def test_the_integer_product():
    a = torch.arange(32 * 8).view(32, 8) % 5
    assert torch_private.int_mm(a.to(torch.int8), a.T.to(torch.int8)).equal((a @ a.T).int())


def test_an_export_is_noticed():
    class Asks(nn.Module):
        def forward(self, x):
            return x + torch_private.is_exporting()

    x = torch.zeros(1)
    assert (Asks()(x), torch.export.export(Asks(), (x,)).module()(x)) == (0, 1)


def test_a_compiled_graph_takes_a_marked_result_as_a_constant():
    constant = torch_private.constant_when_compiled(lambda: len(ROOT.joinpath("README.md").read_text()))
    compiled = torch.compile(lambda x: x + constant(), backend="eager", fullgraph=True)
    assert compiled(torch.zeros(1)) == constant()


@pytest.mark.parametrize(
    "watching",
    [
        BaseTorchFunctionMode,
        Listing,
        forward_ad.dual_level,
        lambda: nn.modules.module.register_module_forward_hook(print),
        lambda: nn.modules.module.register_module_forward_pre_hook(print),
        contextlib.nullcontext,
    ],
)
def test_whatever_watches_torch_is_noticed(watching):
    with watching():
        assert torch_private.is_intercepted() == (watching is not contextlib.nullcontext)


def test_a_transform_is_noticed():
    assert torch.vmap(lambda x: x + torch_private.is_intercepted())(torch.zeros(1)) == 1


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_packed_float_layers():
    x, weight, bias = torch.randn(2, 4, 5, 4), torch.randn(3, 4, 2, 2), torch.randn(3)
    window = (1, 1), (2, 2), (1, 1), 1
    packed = torch_private.pack_float_convolution(weight, window, x.shape)
    torch.testing.assert_close(
        torch_private.packed_float_convolution(x, packed, bias, window), F.conv2d(x, weight, bias, 2, 1)
    )
    matrix = torch.randn(3, 4)
    found = torch_private.packed_float_linear(x, torch_private.pack_float_linear(matrix, 40), bias)
    torch.testing.assert_close(found, F.linear(x, matrix, bias))
