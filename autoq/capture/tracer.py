"""Turns each call of torch that a module's code makes into operations of a graph.

A call is recorded only if it is known that a program can repeat it. Any other raises NotCaptured.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoq import torch_private
from autoq.capture.assumptions import PLAIN, unnoticed
from autoq.capture.dtypes import ir_dtype
from autoq.capture.effects import WithoutEffects, storage_of
from autoq.capture.errors import NotCaptured
from autoq.capture.graph_builder import GraphBuilder
from autoq.capture.layers import form_of
from autoq.capture.outputs import Outputs
from autoq.capture.recurrent import recurrent_op
from autoq.capture.rules import RULES, UNFIT, Context, Predicted
from autoq.capture.rules.indices import guard_by_rule
from autoq.capture.shapes import input_views, predicted_view
from autoq.capture.symbolic import concrete, size_of, wrapped
from autoq.capture.tensors import MadeTensors, Memory, Origin, Sharing, Traced, TracedTensors
from autoq.engine.ir.dtypes import BOOL
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.nesting import leaves_in, mapped
from autoq.engine.ir.ops import ApplyLayer, Foreign, Opaque
from autoq.engine.ir.sizes import Size, hint, product
from autoq.engine.ir.views import Buffer, View, channels_last, dense_strides, views_in
from autoq.errors import one_line
from autoq.models.swapped import LazyWeight
from autoq.quant.kernels.memory import has_memory

# What Python may learn of a tensor.
_SIZES = {"shape", "size", "numel", "nelement", "len"}
_SAME_ON_EVERY_CALL = {
    *("dim", "ndim", "ndimension", "dtype", "element_size", "itemsize"),
    *("device", "get_device", "layout", "requires_grad"),
    *("is_floating_point", "is_complex", "is_signed", "is_quantized", "is_nested", "is_sparse", "is_mkldnn"),
    *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xla", "is_xpu"),
}
_TRUTHS = {"bool", "equal", "allclose", "is_nonzero", "contains"}
_NUMBERS = {"item", "int", "index", "tolist"}

_IN_PLACE_OPERATORS = {"iand", "ior", "ixor", "ilshift", "irshift", "ifloordiv", "imod", "setitem"}
_DEPENDS_ON_LAYOUT = ("as_strided", "resize", "set_", "data")  # the starts of names; a program has layouts of its own
_OUTSIDE_OPERATORS = {"set", "delete", "grad", "backward"}  # what sets an attribute, or works on the autograd graph
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
_CONCATENATIONS = {"cat", "concat", "concatenate"}  # the only rule that takes empty tensors
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_ARGUMENTS = (*PLAIN, *_TORCH_CONSTANTS, View, Size, type(...), range)


@dataclass(frozen=True, eq=False)
class Recording:
    """A graph, and what it names."""

    graph: Graph
    weights: Mapping[str, Tensor]
    foreign: Mapping[Foreign, Any]
    decodes_weights: bool  # of a quantized layer, and so is bound to that very layer


class _Call(NamedTuple):
    """With views and sizes for its arguments. A layer's has no function."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_place: bool = False
    layers: tuple[str, ...] = ()

    @property
    def reads(self) -> list[View]:
        return views_in((self.args, self.kwargs))

    @property
    def key(self) -> Hashable:
        """Equal for calls that give the same. The text tells 1 from 1.0 and True."""
        others = mapped((self.args, self.kwargs), lambda leaf: View if isinstance(leaf, View) else leaf)
        return self.function, self.layers, repr(others), tuple(self.reads)


def _name(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":  # a property
        return getattr(function.__self__, "__name__", name)
    return name[2:-2] if name.startswith("__") else name


def _tensors(value: Any) -> list[Tensor]:
    return leaves_in(value, Tensor)


def _real(value: Any) -> Any:
    return value.decode() if isinstance(value, LazyWeight) else concrete(value)


class Tracer(TorchFunctionMode):
    def __init__(self, readable: Mapping[int, Tensor], names: Mapping[int, str]) -> None:
        """By id, `readable` has the tensors that the module's code may read, and `names` what some are called."""
        super().__init__()
        self._readable = readable
        self._names = names
        self._graph = GraphBuilder()
        self._guards = self._graph.guards
        self._traced = TracedTensors()
        self._made = MadeTensors()
        self._existing: list[Traced] = []  # the inputs and weights
        self._borrowed: set[Buffer] = set()
        self._weights: dict[str, Tensor] = {}
        self._foreign: dict[Any, Foreign] = {}
        self._results: dict[Hashable, list[View]] = {}  # of the calls so far
        self._decodes_weights = False
        self._refusal: str | None = None

    def add_inputs(self, tensors: Sequence[Tensor], widths: Collection[tuple[int, int]]) -> list[View]:
        views = input_views(self._graph, tensors, widths)
        for tensor, view in zip(tensors, views, strict=True):
            self._graph.add_input(view)
            self._add_existing(tensor, view)
        return views

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unnoticed(), self._noting_refusals():
            return self._trace(func, args, kwargs or {})

    def call_layer(self, name: str, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """A layer is one operation whatever its choice, so that a capture serves every plan."""
        with torch_private.without_torch_function(), unnoticed(), self._noting_refusals():
            call = _Call(None, mapped(args, self._symbolic), mapped(kwargs, self._symbolic), layers=(name,))
            real_args, real_kwargs = mapped((args, kwargs), _real)
            result = layer.forward(*real_args, **real_kwargs)
            key = call.key
            if key not in self._results:
                self._results[key] = self._apply_layer(call, layer, result) or self._opaque(call, result)
            return self._bound(result, self._results[key], _tensors((args, kwargs)), Sharing.UNKNOWN)

    def recording(self, inputs: list[View], results: Sequence[Tensor], held: Sequence[Tensor]) -> Recording:
        """`held` are the tensors that the arguments hold after the call."""
        if self._refusal:
            raise NotCaptured(self._refusal)
        caches = self._graph.caches([self._lookup(tensor).view for tensor in held], inputs)
        traced = [self._lookup(tensor) for tensor in results]
        outputs = Outputs(self._graph, self._existing, self._borrowed, {cache.new for cache in caches.values()})
        graph = self._graph.graph(inputs, list(map(outputs.view_for, results, traced)), caches)
        foreign = {name: value for value, name in self._foreign.items()}
        return Recording(graph, self._weights, foreign, self._decodes_weights)

    def has_leaked(self) -> bool:
        """Whether something still holds a tensor that the call made."""
        return self._made.any_is_held()

    @contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        """The module's code could catch the error, and no guard would tell on which calls it comes."""
        try:
            yield
        except NotCaptured as why:
            self._refusal = self._refusal or str(why)
            raise
        except Exception as error:
            self._refusal = self._refusal or f"a call of torch fails ({one_line(error)})"
            raise NotCaptured(self._refusal) from error

    # From torch's objects to the graph's.

    def _add_existing(self, tensor: Tensor, view: View) -> Traced:
        self._existing.append(self._traced.bind(tensor, Traced(view, Origin(Memory(is_callers=True)))))
        return self._existing[-1]

    def _lookup(self, tensor: Tensor) -> Traced:
        if traced := self._traced.get(tensor):
            return traced
        dtype, shape = ir_dtype(tensor.dtype), tuple(tensor.shape)
        if isinstance(tensor, LazyWeight):
            self._decodes_weights = True
            view = View.new(dtype, shape)
            self._graph.add(Opaque(function=self._foreign_name(tensor.decode, "weight"), out=(view,)))
            self._borrowed.add(view.buffer)  # it may be the layer's own tensor
            return self._traced.bind(tensor, Traced(view, Origin(Memory(is_callers=True))))
        if id(tensor) not in self._readable:
            raise NotCaptured("it uses a tensor that was made outside torch")
        name = self._names.get(id(tensor), f"<tensor {len(self._weights)}>")
        self._weights[name] = tensor
        return self._add_existing(tensor, View.of_weight(name, dtype, shape, tensor.stride()))

    def _symbolic(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._lookup(value).view
        if isinstance(value, float):
            return float(value)
        if type(value := size_of(value)) not in _ARGUMENTS:
            raise NotCaptured(f"it passes a {type(value).__name__} to torch")
        return value

    def _foreign_name(self, value: Any, name: str) -> Foreign:
        if value not in self._foreign:
            namesakes = sum(other.name.partition("#")[0] == name for other in self._foreign.values())
            self._foreign[value] = Foreign(f"{name}#{namesakes + 1}" if namesakes else name)
        return self._foreign[value]

    def _as_opaque(self, call: _Call, **fields: Any) -> Opaque:
        def plain(leaf: Any) -> Any:
            return self._foreign_name(leaf, str(leaf)) if isinstance(leaf, _TORCH_CONSTANTS) else leaf

        function = None if call.layers else self._foreign_name(call.function, _name(call.function))
        args, kwargs = mapped((call.args, call.kwargs), plain)
        return Opaque(function=function, args=args, kwargs=kwargs, in_place=call.in_place, layers=call.layers, **fields)

    # What Python learns of tensors.

    def _size(self, name: str, input: Tensor, dim: Any = None) -> Any:
        shape = tuple(input.shape) if isinstance(input, LazyWeight) else self._lookup(input).view.shape
        if name in ("numel", "nelement"):
            return wrapped(product(shape), self._guards)
        if name == "len":
            return self._guards.fixed(shape[0])
        sizes = torch.Size([wrapped(size, self._guards) for size in shape])
        return sizes if dim is None else sizes[dim]

    def _guard_layout(self, view: View) -> None:
        """torch's strides follow from the inputs' layouts, which a call's kind has, and from these equalities."""
        for size, stride, dense in zip(view.shape, view.strides, dense_strides(view.shape), strict=True):
            self._guards.equal(size, 1)
            self._guards.equal(stride, dense)

    def _guard_values(self, name: str, call: _Call, result: Any) -> None:
        """Python is about to act on values, so a later call must find the same ones."""
        if name not in _TRUTHS | _NUMBERS:
            raise NotCaptured(f"it uses Tensor.{name}")
        if self._graph.is_after_layers(call.reads):
            raise NotCaptured("it branches on values that it computes")
        if name in _NUMBERS and any(view.dtype.is_float for view in call.reads):
            raise NotCaptured("it takes a float out of a tensor")
        if not isinstance(result, bool) and self._graph.is_after_inputs(call.reads):
            raise NotCaptured("it takes numbers out of its input")  # the program would serve that batch alone
        if guard_by_rule(Context(self._graph, self._guards, BOOL), call.function, call.args, call.kwargs, result):
            return
        expected = mapped(result, lambda leaf: leaf)  # the module's code may change a list that it gets
        self._graph.add(self._as_opaque(call, out=(), expected=expected))

    # Calls.

    def _trace(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = _name(function)
        if name in _SIZES:
            return self._size(name, *args, **kwargs)
        if name == "is_contiguous":
            self._guard_layout(self._lookup(args[0]).view)
            return function(*args, **kwargs)
        if name in _SAME_ON_EVERY_CALL:
            return function(*args, **kwargs)

        tensors = _tensors((args, kwargs))
        call = _Call(function, mapped(args, self._symbolic), mapped(kwargs, self._symbolic), _is_in_place(name, kwargs))
        self._admit(name, call, tensors)
        real_args, real_kwargs = mapped((args, kwargs), _real)
        read_only = set(map(storage_of, _tensors((real_args, real_kwargs)))) - {0}
        target = self._lookup(tensors[0]).origin if call.in_place else None
        if target:
            read_only.discard(storage_of(tensors[0]))
        is_pure = function in RULES and RULES[function].is_pure and "out" not in kwargs
        with nullcontext() if is_pure else WithoutEffects(name, read_only):  # under it, torch may pick other layouts
            result = function(*real_args, **real_kwargs)

        if target:
            (view,) = self._recorded(name, call, tensors[0])
            target.memory.writes += 1
            self._traced.bind(tensors[0], Traced(view, target))
        elif _tensors(result):
            result = self._bound(result, self._recorded(name, call, result), tensors, _sharing(function, kwargs))
        elif tensors:
            self._guard_values(name, call, result)
        else:  # a function of sizes alone, such as torch.sym_max
            for size in leaves_in((call.args, call.kwargs), Size):
                self._guards.fixed(size)
        return result

    def _admit(self, name: str, call: _Call, tensors: Sequence[Tensor]) -> None:
        function = call.function
        if isinstance(function, FunctionType) and function.__module__.partition(".")[0] != "torch":
            raise NotCaptured(f"it calls {function.__qualname__}, whose code torch hides from the tracer")
        if torch.is_autocast_enabled("cpu"):
            raise NotCaptured("it turns autocast on")
        if name.startswith(_DEPENDS_ON_LAYOUT) or name in _OUTSIDE_OPERATORS:
            raise NotCaptured(f"it uses Tensor.{name}")
        if call.in_place and not (call.args and isinstance(call.args[0], View)):
            raise NotCaptured(f"{name}() writes into an argument")
        if call.in_place and self._lookup(tensors[0]).origin.memory.is_callers:
            raise NotCaptured("it writes into its input or its own tensors")

    def _recorded(self, name: str, call: _Call, result: Any) -> list[View]:
        """The views of the result's tensors. A call that repeats an earlier one adds nothing."""
        key = call.key
        if key not in self._results:
            is_nonzero = name == "where" and len(call.args) == 1 and not call.kwargs
            if (name in _SHAPED_BY_VALUES or is_nonzero) and self._graph.is_after_layers(call.reads):
                raise NotCaptured("its shapes depend on values that it computes")
            self._results[key] = self._by_rule(call, result) or self._opaque(call, result)
        return self._results[key]

    def _describe(self, views: Sequence[View], tensors: Sequence[Tensor]) -> bool:
        """Whether the views have the tensors' types and shapes. Later calls must have the same empty axes."""
        described = [(view.dtype, tuple(map(hint, view.shape))) for view in views]
        if described != [(ir_dtype(tensor.dtype), tensor.shape) for tensor in tensors]:
            return False
        for view in views:
            for size in view.shape:
                if not self._guards.at_most(1, size):
                    self._guards.fixed(size)
        return True

    def _by_rule(self, call: _Call, result: Any) -> list[View] | None:
        rule, tensors = RULES.get(call.function), _tensors(result)
        if rule is None:
            return None
        if any(view.is_empty() for view in call.reads) and _name(call.function) not in _CONCATENATIONS:
            return None
        dtype = ir_dtype(tensors[0].dtype)
        try:
            answer = rule.apply(Context(self._graph, self._guards, dtype), *call.args, **call.kwargs)
        except UNFIT:
            return None
        views = [View.new(dtype, *answer)] if isinstance(answer, Predicted) else views_in(answer)
        arguments = {view.buffer for view in call.reads}
        if any(view.is_empty() and view.buffer not in arguments for view in views):
            return None  # a slice may be empty, but no operation of the compiler's writes nothing
        if not self._describe(views, tensors):
            return None
        if isinstance(answer, Predicted):
            self._graph.add(self._as_opaque(call, out=tuple(views)))
        return views

    def _apply_layer(self, call: _Call, layer: nn.Module, result: Any) -> list[View] | None:
        if op := recurrent_op(self._guards, call.layers, layer, call.args, call.kwargs):
            if not self._describe(op.out, _tensors(result)):
                return None
            self._graph.add(op)
            return list(op.out)
        arguments = [*call.args, *call.kwargs.values()]
        form = form_of(layer)
        if not (form and isinstance(result, Tensor) and result.numel()):
            return None
        if len(arguments) != 1 or not isinstance(x := arguments[0], View):
            return None
        geometry, dtype = form.geometry, ir_dtype(result.dtype)
        if form.is_table:
            out = View.new(dtype, (*x.shape, result.shape[-1]))
        elif not geometry.dims and self._guards.equal(x.shape[-1], geometry.inputs):
            out = View.new(dtype, (*x.shape[:-1], geometry.outputs))
        elif x.rank == geometry.dims + 2 and self._guards.equal(x.shape[1], geometry.inputs):
            spatial = geometry.output_size(geometry.padded_size(x.shape[2:]))
            out = View.new(dtype, (x.shape[0], geometry.outputs, *spatial), channels_last(x.rank))
        else:
            return None
        if not self._describe([out], [result]):
            return None
        return [self._graph.add(ApplyLayer(x=x, layers=call.layers, out=out))]

    def _opaque(self, call: _Call, result: Any) -> list[View]:
        if any(leaf is not None and not isinstance(leaf, Tensor) for leaf in leaves_in(result)):
            raise NotCaptured("it gets numbers along with tensors from one call")
        self._require_plain(_tensors(result))
        binds: list[Size] = []
        views = [predicted_view(self._graph, tensor, (call.args, call.kwargs), binds) for tensor in _tensors(result)]
        self._graph.add(self._as_opaque(call, out=tuple(views), binds=tuple(binds)))
        return views

    def _require_plain(self, tensors: Sequence[Tensor]) -> None:
        if not all(has_memory(tensor) and not (tensor.is_quantized or tensor.is_conj()) for tensor in tensors):
            raise NotCaptured("it uses a tensor that is not a plain one")

    def _bound(self, result: Any, views: Sequence[View], arguments: Sequence[Tensor], sharing: Sharing) -> Any:
        """Gives each tensor of the result its view, and returns the result."""
        self._require_plain(_tensors(result))
        given = set(map(id, arguments))
        if sharing is not Sharing.AS_SEEN and not given.isdisjoint(map(id, _tensors(result))):
            # Another call may get a new tensor in an argument's place, so this one needs an object of its own.
            result = mapped(result, lambda leaf: leaf.view_as(leaf) if id(leaf) in given else leaf)
        for tensor, view in zip(_tensors(result), views, strict=True):
            if id(tensor) not in given:
                self._made.add(tensor)
                self._traced.bind(tensor, Traced(view, self._origin(tensor, view, arguments, sharing)))
        return result

    def _origin(self, tensor: Tensor, view: View, arguments: Sequence[Tensor], sharing: Sharing) -> Origin:
        storage = storage_of(tensor)
        bases = [x for x in arguments if not isinstance(x, LazyWeight) and storage and storage_of(x) == storage]
        if sharing is Sharing.BY_LAYOUT:
            bases = [arguments[0]]
        if not bases:
            return Origin()
        base = self._lookup(bases[0])
        if base.view.buffer is not view.buffer and isinstance(self._graph.writer.get(view.buffer), Opaque):
            self._borrowed.add(view.buffer)
        return base.origin if sharing is Sharing.AS_SEEN else Origin(base.origin.memory)


def _sharing(function: Any, kwargs: Mapping[str, Any]) -> Sharing:
    if function is Tensor.to and "memory_format" in kwargs:
        return Sharing.BY_LAYOUT
    return RULES[function].sharing if function in RULES else Sharing.UNKNOWN


def _is_in_place(name: str, kwargs: Mapping[str, Any]) -> bool:
    if "dropout" in name and not (kwargs.get("training", True) and kwargs.get("p", 1)):
        return False  # it does nothing
    return name.endswith("_") or name in _IN_PLACE_OPERATORS or bool(kwargs.get("inplace"))
