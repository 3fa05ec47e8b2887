"""The private names of torch that autoq relies on. Each has a test, so that a new torch shows which one has changed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import TorchDispatchMode

TensorBase = torch._C.TensorBase
OPERATION_NAMESPACES = [
    getattr(torch._C, name) for name in ("_VariableFunctions", "_nn", "_fft", "_linalg", "_special")
]
EXTENSION_FILE: str = torch._C.__file__

without_torch_function = torch._C.DisableTorchFunction
no_torch_function = torch._C._disabled_torch_function_impl
make_wrapper_subclass = Tensor._make_wrapper_subclass
make_per_tensor_quantized = torch._make_per_tensor_quantized_tensor
make_per_channel_quantized = torch._make_per_channel_quantized_tensor
has_storage = torch._C._has_storage
is_view = Tensor._is_view
int_mm = torch._int_mm
dict_version = torch._C._dynamo.guards.dict_version  # changes whenever a key is set or removed


class DispatchMode(TorchDispatchMode):
    """Sees each operator that torch runs."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Given these tensors again, it tells whether each still has its type, shape, strides and `requires_grad`.

    It is one loop in C++. It also says no where a tensor comes twice, or torch's modes are not the present ones.
    """
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def version(tensor: Tensor) -> int:
    """Counts the writes to its memory. Inference tensors have no count."""
    return 0 if tensor.is_inference() else tensor._version


def storage_users(tensor: Tensor) -> int:
    """Rises with each tensor that is on its memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def declared_arguments(operator: Any) -> Sequence[Any]:
    return operator._schema.arguments


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # torch 2.9's is_exporting() is true in any compile


def is_intercepted() -> bool:
    """Whether a mode, a transform or a hook for all modules sees what torch does."""
    return bool(
        torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
    )


def constant_when_compiled(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which imports the compiler."""
    function._dynamo_marked_constant = True
    return function


def pack_float_linear(weight: Tensor, rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def packed_float_linear(x: Tensor, packed: Tensor, bias: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def pack_float_convolution(weight: Tensor, window: Sequence[Any], shape: Sequence[int]) -> Tensor:
    """`window` is the padding, stride, dilation and groups, and `shape` a typical input's."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *window, shape)


def packed_float_convolution(x: Tensor, packed: Tensor, bias: Tensor, window: Sequence[Any]) -> Tensor:
    return torch.ops.mkldnn._convolution_pointwise(x, packed, bias, *window, "none", [], "")
