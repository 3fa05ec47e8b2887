"""Watches the float model run: its layers' statistics, and which switches apply to it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from autoq import torch_private
from autoq.errors import InputError
from autoq.models.batches import cloned, is_empty, tensors_in
from autoq.models.caller import Caller
from autoq.models.padding import PaddingWatch
from autoq.quant.calibration.statistics import Statistics
from autoq.quant.choice import PRODUCTS, products_of
from autoq.quant.layers.base import Layer
from autoq.quant.ranges import OBSERVERS


@contextmanager
def watching(modules: Mapping[str, nn.Module], before: Callable[[str, tuple, dict], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, module in modules.items():
            hook = partial(lambda name, _, args, kwargs: before(name, args, kwargs), name)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def first_input(args: tuple, kwargs: dict) -> Any:
    return args[0] if args else next(iter(kwargs.values()))


class _CallWatch(TorchFunctionMode):
    """Notices attention, residuals, and calls that fail or mean something else on a channels-last tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.views = self.attends = False
        self.residual_readers: set[str] = set()
        self.readers = WeakTensorKeyDictionary()  # of the tensors that convolutions have read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.views |= name in ("view", "view_as", "as_strided", "stride", "view_as_complex")
        self.attends |= name in ("scaled_dot_product_attention", "softmax")
        if name.strip("_") in ("add", "iadd"):
            self.residual_readers.update(*(self.readers.get(x, ()) for x in args if isinstance(x, Tensor)))
        return func(*args, **(kwargs or {}))


class Calibration:
    """One pass over the calibration batches, which serves every choice."""

    def __init__(self, model: nn.Module, layers: dict[str, Layer], caller: Caller) -> None:
        self.model, self.layers, self.caller = model, layers, caller
        self.statistics: dict[str, Statistics] = {}
        self.called: set[str] = set()
        self.example: Any = None
        self.channels_last = False  # convolutions that run by themselves may leave their outputs in that layout
        self.attends = False
        self.residual_readers: set[str] = set()  # the convolutions whose input is also added on further down

    def _watched(self, calls: _CallWatch, batch: Any) -> Any:
        try:
            with calls:
                return self.caller(self.model, batch)
        except Exception as error:
            if not type(error).__module__.startswith(("torch._dynamo", "torch._higher_order_ops")):
                raise
            raise InputError(
                "model: layers inside torch.cond, torch.while_loop or a full-graph compile cannot be calibrated; "
                "use plain Python there, or quantize dynamically with no calibration"
            ) from error

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Any], observers: Collection[str]) -> None:
        for_all = [name for name in observers if name in OBSERVERS or name == PRODUCTS]
        for name, layer in self.layers.items():
            gathered = [*for_all, PRODUCTS] if products_of(name) in observers else for_all
            if layer.handler and (statistics := layer.handler.statistics(layer, gathered)):
                self.statistics[name] = statistics
        number, calls, padding = 0, _CallWatch(), PaddingWatch(self.model)

        def record(name: str, args: tuple, kwargs: dict) -> None:
            self.called.add(name)
            if name not in self.statistics:
                return
            x, statistics = first_input(args, kwargs), self.statistics[name]
            try:
                with torch_private.without_torch_function():
                    statistics.update(x, padding.real_positions(x, statistics.geometry.positions(x.shape)))
            except InputError as error:
                raise InputError(f'layer "{name}", calibration batch {number}: {error}') from None
            if self.layers[name].is_convolution:
                calls.readers.setdefault(x, set()).add(name)

        spatial_output = False
        with padding.watching(), watching({name: layer.module for name, layer in self.layers.items()}, record):
            for number, batch in enumerate(batches):  # noqa: B007 (`record` reads it)
                if is_empty(batch):
                    continue
                if self.example is None:
                    self.caller.check(self.model, batch)
                    self.example = cloned(batch)
                padding.begin(batch, self.caller.decoder is not None)
                output = self._watched(calls, batch)
                spatial_output |= any(tensor.dim() > 2 for tensor in tensors_in(output))
        if self.example is None:
            raise InputError("calibration: there are no batches, or all are empty")
        self.channels_last = not (calls.views or spatial_output)
        self.attends, self.residual_readers = calls.attends, calls.residual_readers
