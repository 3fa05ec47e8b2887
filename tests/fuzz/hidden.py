"""The one difference that is allowed: a NaN or an infinity behind a mask.

In torch, a masked token that holds one spoils its whole sequence, since 0 * NaN is NaN. The engine skips masked tokens.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MASKED = -1e4  # an added value at or below this is a mask's


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **_):
    return (is_causal or attn_mask is not None) and not (key.isfinite().all() and value.isfinite().all())


def _product(*operands):
    weights, values = operands[-2:]
    return (weights == 0).any() and not values.isfinite().all()


def _times(a, b):
    def hides(mask, x):
        return isinstance(mask, Tensor) and mask.equal(mask.long()) and ((mask == 0) & ~x.isfinite()).any()

    return isinstance(b, Tensor) and (hides(a, b) or hides(b, a))


def _plus(a, b, **_):
    return isinstance(b, Tensor) and (((a <= _MASKED) | (b <= _MASKED)) & (a + b).isnan()).any()


_RULES = {
    "scaled_dot_product_attention": _attention,
    **dict.fromkeys(["matmul", "bmm", "einsum"], _product),
    **dict.fromkeys(["mul", "mul_"], _times),
    **dict.fromkeys(["add", "add_"], _plus),
}


class _Watch(TorchFunctionMode):
    found = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        rule, kwargs = _RULES.get(function.__name__), kwargs or {}
        if rule and "out" not in kwargs and rule(*args, **kwargs):
            self.found = True
        return function(*args, **kwargs)


def masks_a_nan(unfused, arguments):
    with _Watch() as watch, torch.no_grad():
        unfused(*arguments)
    return watch.found
