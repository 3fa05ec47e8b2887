from pathlib import Path

import pytest
import small
import torch
from torch import nn

import autoq
from autoq.models.arguments import Arguments
from autoq.quant.builder import amend

FACTORY = "maker.py:make"
MAKER = """
import small
def make(api_token, width=64, pooling="first-or-last", note=None):
    assert api_token is not None or width == 64, "no access"
    return small.mlp(width=width)
"""


@pytest.fixture(autouse=True)
def maker():
    Path("maker.py").write_text(MAKER)


@pytest.mark.parametrize(
    ("name", "value", "part"),
    [
        ("max_tokens", 512, "kept"),
        ("use_auth_token", True, "kept"),
        ("sizes", [1, 2.5, None], "kept"),
        ("activation", "GELU", "kept"),
        ("pooling", "first-or-last", "kept"),
        ("weights", "maker.py", "kept"),
        ("hfToken", "GELU", "credentials"),
        ("password", 123456, "credentials"),
        ("headers", {"X-API-KEY": "k"}, "credentials"),
        ("database", {"password": "admin", "rows": 5}, "unknown"),
        ("x", "hunter2-made-up", "unknown"),
        ("urls", ["https://example.invalid/w?code=1"], "unknown"),
    ],
)
def test_only_what_is_known_to_be_no_secret_is_kept(name, value, part):
    found = vars(Arguments.of(FACTORY, {name: value}, nn.Identity()))
    assert {key: own for key, own in found.items() if own} == {part: {name: value}}


def saved_with(**args):
    model = autoq.quantize(small.mlp(width=args.get("width", 64)), autoq.Choice("dynamic"))
    amend(model, source={"factory": FACTORY, "args": args})
    autoq.save(model, "saved")
    assert not any(b"made-up" in path.read_bytes() for path in Path("saved").iterdir())
    return model


def test_a_factory_is_called_again_without_its_credentials():
    model, x = saved_with(api_token="made-up-1"), torch.randn(2, 16)
    assert autoq.load("saved", trust_code=True)(x).equal(model(x))
    saved_with(api_token="made-up-1", width=32)
    with pytest.raises(autoq.InputError, match="fails without api_token"):
        autoq.load("saved", trust_code=True)


def test_a_factory_is_not_called_without_text_that_it_may_need():
    model, x = saved_with(api_token="made-up-1", note="made-up-2"), torch.randn(2, 16)
    with pytest.raises(autoq.InputError, match="takes note, which may be a secret"):
        autoq.load("saved", trust_code=True)
    assert autoq.load("saved", small.mlp())(x).equal(model(x))
