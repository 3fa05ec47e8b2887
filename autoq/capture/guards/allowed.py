"""The native code that a captured module may use.

Python code is watched as it runs. Native code cannot be, so it is allowed only if it is known to depend on nothing but
its arguments and to change nothing else, or if it is an operation of torch, which the tracer records.
"""

import re
from functools import lru_cache
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

import torch

from autoq import torch_private

_PURE_BUILTINS = frozenset(
    {"abs", "all", "any", "ascii", "bin", "callable", "chr", "divmod", "format", "hash", "hex", "id", "isinstance"}
    | {"issubclass", "iter", "len", "max", "min", "next", "oct", "ord", "pow", "repr", "round", "sorted", "sum"}
)
_PURE_PACKAGES = frozenset(
    {"math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "collections", "_collections"}
    | {"_bisect", "_abc", "re", "_sre", "_string", "types", "typing", "_typing", "weakref", "_weakref"}
    | {"_contextvars", "numpy"}
)
_PURE_ELSEWHERE = frozenset({"sys.intern", "sys.exc_info", "sys.getrecursionlimit", "posix.fspath", "nt.fspath"})
# What those packages and the built-in types have that reads the outside world, or attributes that no code names.
_IMPURE = frozenset({"attrgetter", "methodcaller", "fromfile", "tofile", "dump", "copy_context", "memoryview"})
_IMPURE |= {"insort", "insort_left", "insort_right", "setitem", "delitem", "copyto"}  # these write into an argument
_IMPURE_TYPES = frozenset({"generator", "coroutine", "async_generator", "frame"})

# These depend on their arguments alone, or set what a `with` block puts back.
_TORCH_NEUTRAL = re.compile(
    r"_has_torch_function\w*|_disabled_torch_\w+|_set_grad_enabled|_is_autocast_available|\w*autocast_\w+"
    r"|_(push_on|pop)_torch_function_stack|_get_function_stack_at|unwrap_if_dead|_set_sdp_\w+|_log_api_usage_once"
    r"|_(cuda|xpu)_isCurrentStreamCapturing"  # transformers asks; no work on the CPU is part of such a capture
)
_TORCH_SETTING = re.compile(r"_?(is|get|has|are|len)_\w+")
_CHANGED_BY_CAPTURE = frozenset({"is_inference_mode_enabled"})
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_MOST_CLASSES = 4096


@lru_cache(maxsize=_MOST_CLASSES)
def is_native(cls: type) -> bool:
    """Whether it is defined in C, and so may hold state that is no attribute."""
    if not cls.__flags__ & _HEAP_TYPE:
        return True
    for member in vars(cls).values():
        if isinstance(member, WrapperDescriptorType | MethodDescriptorType) and member.__objclass__ is cls:
            return True
        if isinstance(member, BuiltinFunctionType) and member.__self__ is cls:
            return True
        if type(member).__name__ == "instancemethod":  # as pybind11 makes them
            return True
    return False


def native_base(cls: type) -> type:
    return next(base for base in cls.__mro__ if is_native(base))


def _is_random(module: str) -> bool:
    return any(part in ("random", "_random") for part in module.split("."))


def is_allowed_class(cls: type) -> bool:
    """Whether code may make and use instances of this native class."""
    module = cls.__module__
    if _is_random(module) or cls.__name__ in _IMPURE | _IMPURE_TYPES or cls is torch.Generator:
        return False
    return module.partition(".")[0] in {*_PURE_PACKAGES, "builtins", "torch"}


def _module_of(function: BuiltinFunctionType) -> str:
    owner = function.__self__
    return function.__module__ or (owner.__name__ if isinstance(owner, ModuleType) else "")


def is_pure(function: BuiltinFunctionType) -> bool:
    module, name = _module_of(function), function.__name__
    if function is torch_private.make_wrapper_subclass:  # a quantized layer's `weight` is one
        return True
    if module == "builtins":
        return name in _PURE_BUILTINS
    if module.partition(".")[0] == "torch":
        is_operation = any(getattr(space, name, None) is function for space in torch_private.OPERATION_NAMESPACES)
        return is_operation or (bool(_TORCH_NEUTRAL.fullmatch(name)) and not is_torch_setting(function))
    if _is_random(module) or name in _IMPURE:
        return False
    return module.partition(".")[0] in _PURE_PACKAGES or f"{module}.{name}" in _PURE_ELSEWHERE


def is_torch_setting(function: BuiltinFunctionType) -> bool:
    """Whether it tells one of torch's settings when it is called with no arguments, so that a guard can ask again."""
    name = function.__name__
    if _module_of(function).partition(".")[0] != "torch" or not _TORCH_SETTING.fullmatch(name):
        return False
    if name in _CHANGED_BY_CAPTURE or name.startswith("_has_torch_function"):
        return False
    try:
        function()
    except (TypeError, RuntimeError):
        return False
    return True


def refusal_for(value: Any) -> str:
    """The reason to give when code reaches something that is not allowed."""
    owner = getattr(value, "__self__", None) if isinstance(value, BuiltinFunctionType) else None
    kind = value if isinstance(value, type) else type(value)
    if isinstance(value, BuiltinFunctionType) and (owner is None or isinstance(owner, ModuleType) or value.__module__):
        return "it draws random numbers" if _is_random(_module_of(value)) else f"it calls {value.__name__}()"
    modules = [base.__module__ for base in kind.__mro__] + [str(getattr(value, "__module__", ""))]
    if any(map(_is_random, modules)) or kind is torch.Generator:
        return "it draws random numbers"
    name = kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
    return f"it uses a {name}, whose state cannot be guarded"
