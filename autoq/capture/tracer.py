"""Turns each call of torch that a module's code makes into a step of a graph."""

import gc
import re
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoq.capture.assumptions import PLAIN, unnoticed
from autoq.capture.graph import Call, Graph, NotCaptured, Step, leaves_in, mapped, pruned, views_in
from autoq.capture.layers import form_of
from autoq.capture.operations import TOKENS_FIRST, Operation, Operations
from autoq.capture.reshaping import Reshaping
from autoq.capture.sizes import Guards, Int, Size, hint, product, symbol
from autoq.capture.symbolic import concrete, size_of, wrapped
from autoq.capture.views import Buffer, View, channels_last, order_of
from autoq.engine.native.jobs import has_memory
from autoq.models.swapped import LazyWeight

_FIXED_FACTS = re.compile(r"n?dim(ension)?|dtype|device|layout|requires_grad|element_size|itemsize|is_(?!nonzero)\w+")
_READS_VALUES = {"bool", "item", "int", "index", "tolist", "equal", "allclose", "is_nonzero", "contains"}
_RANDOM = re.compile(r"rand|bernoulli|binomial|multinomial|normal_?$|uniform|poisson|exponential|gumbel|rrelu|dropout")
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
_IN_PLACE = {"iadd", "isub", "imul", "idiv", "itruediv", "ipow", "iand", "ior", "ixor", "setitem"}
_ARGUMENTS = (*PLAIN, View, Size, torch.dtype, torch.device, torch.layout, torch.memory_format, type(...), range)
_UNFIT = (TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError)  # a rule met arguments of another kind


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _name(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    name = function.__self__.__name__ if name == "__get__" else name
    return name[2:-2] if name.startswith("__") else name


def _tensors(value: Any) -> list[Tensor]:
    return leaves_in(value, Tensor)


class Tracer(TorchFunctionMode):
    def __init__(self, own: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.guards, self.symbols = Guards(), 0
        self.steps: list[Step] = []
        self.constants: dict[Buffer, Tensor] = {}
        self._made: list[weakref.ref[Tensor]] = []
        self._own = own  # by id: the module's tensors, and those that its code turns out to read
        self._known: dict[int, tuple[weakref.ref[Tensor], int, View]] = {}
        self._protected: set[int] = set()  # the memory of inputs and constants
        self._results: dict[Any, Any] = {}  # of the calls so far, by function and arguments
        self._operation: dict[Buffer, str] = {}
        self._computed: set[Buffer] = set()  # what depends on a layer's output
        self._reshaping = Reshaping(self.guards, self.copy)
        self._operations = Operations(self.guards, lambda view: self._operation.get(view.buffer, ""))

    def _bind(self, tensor: Tensor, view: View) -> View:
        self._known[id(tensor)] = weakref.ref(tensor), _version(tensor), view
        return view

    def _symbol(self, value: int) -> Size:
        self.symbols += 1
        found = symbol(self.symbols - 1, value)
        self.guards.at_most(1, found)
        return found

    def add_inputs(self, tensors: Sequence[Tensor], widths: set[tuple[int, int]]) -> list[View]:
        """Axes of one size share a symbol. `widths` are the axes and sizes that layers take, which stay fixed."""
        symbols: dict[tuple[bool, int], Size] = {}
        views = []
        for tensor in tensors:
            shape: list[Int] = list(tensor.shape)
            for axis, size in enumerate(tensor.shape):
                wide = tensor.is_floating_point() and {(axis, size), (axis - tensor.dim(), size)} & widths
                if axis == 0 or not (size == 1 or wide):
                    key = axis == 0, size
                    shape[axis] = symbols[key] = symbols.get(key) or self._symbol(size)
            order = None if tensor.is_contiguous() or 0 in tensor.stride() else order_of(tensor.stride())
            if order and tensor.dim() == 4 and tensor.permute(TOKENS_FIRST).is_contiguous():
                order = TOKENS_FIRST  # with a batch of one, the strides leave that open
            views.append(self._bind(tensor, View.new(tensor.dtype, shape, order)))
            self._protected.add(_storage(tensor))
        return views

    def view_of(self, tensor: Tensor) -> View:
        if (known := self._known.get(id(tensor))) and known[0]() is tensor:
            if known[1] != _version(tensor):
                raise NotCaptured("it writes into a tensor through a view of it")
            return known[2]
        if isinstance(tensor, LazyWeight):
            out = View.new(tensor.dtype, tensor.shape)
            self.steps.append(Call(function=tensor.decode, name="weight", args=(), out=out))
            return self._bind(tensor, out)
        if id(tensor) not in self._own:
            raise NotCaptured("it uses a tensor that was made outside torch")
        view = View(Buffer(tensor.dtype, tuple(tensor.shape)), tuple(tensor.shape), tensor.stride())
        self.constants[view.buffer] = tensor
        self._protected.add(_storage(tensor))
        return self._bind(tensor, view)

    def _symbolic(self, value: Any) -> Any:
        value = self.view_of(value) if isinstance(value, Tensor) else size_of(value)
        if type(value) not in _ARGUMENTS and not isinstance(value, float):
            raise NotCaptured(f"it passes a {type(value).__name__} to torch")
        return value

    def copy(self, view: View) -> View:
        """A contiguous one."""
        out = View.new(view.dtype, view.shape)
        self._add(Call(function=Tensor.clone, name="clone", args=(view,), operation="copy", given={"a": view}, out=out))
        return out

    def _add(self, call: Call) -> None:
        self.steps.append(call)
        self._operation |= dict.fromkeys(call.writes, call.operation)
        if call.function is None or any(view.buffer in self._computed for view in call.reads):
            self._computed.update(call.writes)

    def _guessed(self, result: Tensor, arguments: Any, binds: list[Size]) -> View:
        """An unknown operation's shape is put together from its arguments' sizes, and checked on every call."""
        items = leaves_in(arguments)
        shapes = [item.shape for item in items if isinstance(item, View)]
        anywhere = [size for item in items for size in (item.shape if isinstance(item, View) else [item])]
        shape: list[Int] = []
        for axis, size in enumerate(result.shape):
            beside = [own[axis] for own in shapes if len(own) == result.dim()]
            given = [item for item in items if isinstance(item, Size)]
            options = beside + given + (anywhere if size > 1 or not (axis or beside) else [])
            options = [option for option in options if type(option) in (int, Size) and hint(option) == size]
            if not options and size > 1 and any(isinstance(option, Size) for option in anywhere):
                binds.append(self._symbol(size))
                options.append(binds[-1])
            shape.append(next((o for o in options if o != 1), size))
        plain = result.is_contiguous() or 0 in result.stride()
        return View.new(result.dtype, shape, None if plain else order_of(result.stride()))

    def _record(self, call: Call, known: Operation | None, result: Any) -> Any:
        """Returns the result's views."""
        key = call.function, call.layers, repr((call.args, call.kwargs)), tuple(view.buffer for view in call.reads)
        if key not in self._results:
            binds: list[Size] = []
            if known and isinstance(result, Tensor) and tuple(map(hint, known.shape)) == result.shape:
                out = View.new(result.dtype, known.shape, known.order)
                call = replace(call, operation=known.name, given=known.given)
                for size in known.shape:
                    self.guards.at_most(1, size)
            else:
                guess = partial(self._guessed, arguments=(call.args, call.kwargs), binds=binds)
                out = mapped(result, lambda item: guess(item) if isinstance(item, Tensor) else item)
            self._add(replace(call, out=out, binds=tuple(binds)))
            self._results[key] = out
        return self._results[key]

    def _keep(self, result: Any, out: Any) -> None:
        for tensor, view in zip(_tensors(result), views_in(out), strict=True):
            if not has_memory(tensor) or tensor.is_quantized:
                raise NotCaptured("it uses a tensor that is not a plain one")
            if id(tensor) not in self._own:
                self._made.append(weakref.ref(tensor))
                self._bind(tensor, view)

    def _size(self, name: str, x: Tensor, dim: Any = None) -> Any:
        shape = tuple(x.shape) if isinstance(x, LazyWeight) else self.view_of(x).shape
        if name in ("numel", "nelement"):
            return wrapped(product(shape), self.guards)
        if name == "len":
            return self.guards.fixed(shape[0])
        sizes = torch.Size([wrapped(size, self.guards) for size in shape])
        return sizes if dim is None else sizes[dim]

    def _reshaped(self, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        rule = None if name.startswith("_") else getattr(self._reshaping, name, None)
        try:
            found = rule(*args, **kwargs) if rule else None
        except _UNFIT:
            return None
        described = [(view.dtype, tuple(map(hint, view.shape))) for view in views_in(found)]
        return found if described and described == [(t.dtype, t.shape) for t in _tensors(result)] else None

    def _check(self, call: Call, result: Any) -> None:
        """Python is about to branch on values, so a later call must find the same ones."""
        if any(view.buffer in self._computed for view in call.reads):
            raise NotCaptured("it branches on values that it computes")
        if call.name not in ("bool", "equal", "allclose") and any(v.dtype.is_floating_point for v in call.reads):
            raise NotCaptured("it takes a float out of a tensor")
        self.steps.append(replace(call, expected=result))

    def _trace(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, tensors = _name(function), _tensors((args, kwargs))
        if name in ("shape", "size", "numel", "nelement", "len"):
            return self._size(name, *args, **kwargs)
        if _FIXED_FACTS.fullmatch(name):
            return function(*args, **kwargs)
        if torch.is_autocast_enabled("cpu"):
            raise NotCaptured("it turns autocast on")
        idle = "dropout" in name and not (kwargs.get("training", True) and kwargs.get("p", 1))
        in_place = not idle and (name in _IN_PLACE or name.endswith("_") or kwargs.get("inplace") is True)
        own_args, own_kwargs = mapped((args, kwargs), self._symbolic)
        call = Call(function=function, name=name, args=own_args, kwargs=own_kwargs, in_place=in_place, out=None)
        changed = [*_tensors(kwargs.get("out")), *tensors[:in_place], *tensors[1:3] * (kwargs.get("training") is True)]
        if any(isinstance(tensor, LazyWeight) for tensor in changed):
            raise NotCaptured("it writes into a weight")
        if name in ("data", "set", "as_strided") or any(_storage(tensor) in self._protected for tensor in changed):
            raise NotCaptured("it writes into its input or its own tensors" if changed else f"it uses Tensor.{name}")
        drops = name == "scaled_dot_product_attention" and (kwargs.get("dropout_p") or any(args[4:5]))
        if drops or (_RANDOM.search(name) and not idle):
            raise NotCaptured("it draws random numbers")
        versions = list(map(_version, tensors))
        real_args, real_kwargs = mapped(
            (args, kwargs), lambda x: x.decode() if isinstance(x, LazyWeight) else concrete(x)
        )
        result = function(*real_args, **real_kwargs)
        if versions[in_place:] != list(map(_version, tensors))[in_place:]:
            raise NotCaptured(f"{name}() writes into an argument")
        made = tensors[0] if in_place else result
        if not _tensors(made):
            if tensors and name not in _READS_VALUES:
                raise NotCaptured(f"it uses Tensor.{name}")
            if tensors:
                self._check(call, result)
            return result
        by_values = name in _SHAPED_BY_VALUES or (name == "where" and len(tensors) == 1 == len(args))
        if by_values and any(view.buffer in self._computed for view in call.reads):
            raise NotCaptured("its shapes depend on values that it computes")
        out = self._reshaped(name, own_args, own_kwargs, made)
        if out is None:
            try:
                known = self._operations.of(name[name in _IN_PLACE :].removesuffix("_"), own_args, dict(own_kwargs))
            except _UNFIT:
                known = None
            out = self._record(call, known, made)
        self._keep(made, out)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unnoticed():
            return self._trace(func, args, kwargs or {})

    def call_layer(self, name: str, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), unnoticed():
            return self._trace_layer(name, layer, args, kwargs)

    def _trace_layer(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        """A layer is one step whatever its choice, so that a capture serves every plan."""
        own_args, own_kwargs = mapped((args, kwargs), self._symbolic)
        result, known = layer.forward(*args, **kwargs), None
        if (form := form_of(layer)) and len(views := views_in((own_args, own_kwargs))) == 1:
            x, g = views[0], form.geometry
            if g is None:
                known = Operation("lookup", (*x.shape, result.shape[-1]), None, {"x": x})
            elif not g.dims and self.guards.equal(x.shape[-1], g.inputs):
                known = Operation("linear", (*x.shape[:-1], g.outputs), None, {"x": x})
            elif x.rank == g.dims + 2 and self.guards.equal(x.shape[1], g.inputs):
                sizes = g.output_size(g.padded_size(x.shape[2:]))
                known = Operation("linear", (x.shape[0], g.outputs, *sizes), channels_last(x.rank), {"x": x})
        call = Call(
            function=None, name=type(layer).__name__, args=own_args, kwargs=own_kwargs, layers=(name,), out=None
        )
        self._keep(result, self._record(call, known, result))
        return result

    def has_leaked(self) -> bool:
        """Whether something still holds a tensor that the call made."""
        if any(tensor() is not None for tensor in self._made):
            gc.collect()
        return any(tensor() is not None for tensor in self._made)

    def growing(self, tensors: Sequence[Tensor], inputs: Sequence[View]) -> dict[Buffer, tuple[View, Buffer]]:
        """Those of these tensors that are an input with more tokens appended, each with its view and that input."""
        views, found = set(map(self.view_of, tensors)), {}
        for step in self.steps:
            if isinstance(step, Call) and step.operation == "cat" and step.out in views:
                (old, *new), axis = step.given.values()
                if (len(new), step.out.rank, axis) == (1, 4, 2) and old in inputs and old not in views:
                    found[step.out.buffer] = step.out, old.buffer
        return found

    def add_output(self, tensor: Tensor, others: dict[Buffer, int], growing: Collection[Buffer]) -> View:
        """The caller gets a tensor of its own wherever the module gave one, and a contiguous one likewise."""
        if (view := self.view_of(tensor)).buffer in growing:
            return view
        shared = view.buffer not in self._operation or others.setdefault(view.buffer, _storage(tensor)) != _storage(
            tensor
        )
        lying = View.new(view.dtype, view.shape).strides
        apart = any(size != 1 and a != b for size, a, b in zip(view.shape, view.strides, lying, strict=True))
        own = shared and _storage(tensor) not in self._protected
        return self.copy(view) if own or (apart and tensor.is_contiguous() and view.is_whole()) else view

    def graph(self, inputs: list[View], results: Sequence[Tensor], held: Sequence[Tensor]) -> Graph:
        """`held` are the tensors that the arguments hold after the call."""
        growing = self.growing(held, inputs)
        storages: dict[Buffer, int] = {}
        outputs = [self.add_output(tensor, storages, growing) for tensor in results]
        return Graph(inputs, pruned(self.steps, outputs), outputs, self.constants, self.guards, self.symbols, growing)
