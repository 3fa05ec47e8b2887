"""Whatever a module's code reads is guarded, or the module is not captured whole. What it does happens once."""

import contextvars
import dataclasses
import functools
import io
import itertools
import logging
import os
import random
import sys
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from quant.programs import Around, unfused, variants_of
from torch import nn

import autoq
from autoq.capture import fused
from autoq.capture.report import fusion_of

pytestmark = pytest.mark.usefixtures("no_gradients")

X = torch.linspace(-1, 1, 16).reshape(2, 8)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def scaled_by(read, **parts):
    """A quantized model that multiplies its output by what `read` gives for it."""
    model = Around(lambda m, x: m.inner(x) * read(m), inner=nn.Sequential(nn.Linear(8, 8)))
    quantized = autoq.quantize(model, autoq.Choice("weight_only"))
    vars(quantized).update(parts)
    return quantized


def gain_of(model):
    return pytest.approx(float(model(X)[0, 0] / unfused(model.inner, X)[0, 0]), rel=1e-4)


def reason_of(model):
    outer, *inner = fusion_of(model, lambda: model(X))
    assert outer["fused"] or inner[0]["fused"]
    return outer.get("reason")


def function_in(source, file="script.py", **names):
    exec(compile(source, file, "exec"), names)
    return names["read"], names


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def module_attribute():
    settings = types.ModuleType("settings")
    settings.head = types.SimpleNamespace(gain=1.0)
    read, _ = function_in("def read(m): return settings.head.gain", settings=settings)
    return scaled_by(read), lambda: setattr(settings.head, "gain", 3.0)


def global_of_an_installed_library():
    read, names = function_in("def read(m): return GAIN", torch.__file__, GAIN=1.0)
    return scaled_by(read), lambda: names.update(GAIN=3.0)


def global_that_hides_a_builtin():
    read, names = function_in("def read(m): return abs(1)")
    return scaled_by(read), lambda: names.update(abs=lambda _: 3)


def import_inside_the_function():
    read, _ = function_in("def read(m):\n from colorsys import ONE_THIRD\n return 3 * ONE_THIRD")
    return scaled_by(read), lambda: setattr(sys.modules["colorsys"], "ONE_THIRD", 1.0)


def attribute_of_a_base_class():
    base = type("Base", (), {"gain": 1.0})
    held = type("Derived", (base,), {})()
    return scaled_by(lambda m: m.held.gain, held=held), lambda: setattr(base, "gain", 3.0)


def attribute_that_comes_to_hide_the_classes():
    held = type("Settings", (), {"gain": 1.0})()
    held.other = 0
    return scaled_by(lambda m: held.gain), lambda: (delattr(held, "other"), setattr(held, "gain", 3.0))


def attribute_that_was_missing():
    model = scaled_by(lambda m: getattr(m, "gain", 1.0))
    return model, lambda: setattr(model, "gain", 3.0)


def attribute_by_a_computed_name():
    model = scaled_by(lambda m: getattr(m, f"gain_{m.level}"), level=1, gain_1=1.0)
    return model, lambda: setattr(model, "gain_1", 3.0)


def attribute_by_a_name_in_a_loop():
    held = types.SimpleNamespace(a=0.0, b=1.0)
    return scaled_by(lambda m: sum([getattr(held, name) for name in "ab"])), lambda: setattr(held, "b", 3.0)


def attribute_through_vars():
    held = types.SimpleNamespace(a=1.0)
    return scaled_by(lambda m: sum(vars(held).values())), lambda: setattr(held, "b", 2.0)


def attribute_of_a_quantized_layer():
    model = scaled_by(lambda m: getattr(m.inner[0], "gain", 1.0))
    return model, lambda: setattr(model.inner[0], "gain", 3.0)


def attribute_in_a_format_string():
    model = scaled_by(lambda m: int("{0.gain}".format(m)), gain=1)  # noqa: UP030, UP032
    return model, lambda: setattr(model, "gain", 3)


def namespaces_that_are_compared():
    settings, default = types.SimpleNamespace(level=1), types.SimpleNamespace(level=1)
    return scaled_by(lambda m: 1 if settings == default else 3), lambda: setattr(settings, "level", 2)


def property_of_a_slot():
    slotted = Slotted()
    held = type("View", (), {"value": property(lambda _: slotted.gain)})()
    return scaled_by(lambda m: held.value), lambda: setattr(slotted, "gain", 3.0)


def special_method():
    kind = type("Table", (), {"__getitem__": lambda *_: 1.0})
    return scaled_by(lambda m: m.table[0], table=kind()), lambda: setattr(kind, "__getitem__", lambda *_: 3.0)


def class_of_an_object():
    held, other = type("One", (), {"gain": 1.0})(), type("Three", (), {"gain": 3.0})
    return scaled_by(lambda m: held.gain), lambda: setattr(held, "__class__", other)


def closure():
    gain = 1.0

    def change():
        nonlocal gain
        gain = 3.0

    return scaled_by(lambda m: gain), change


def default_argument():
    def gain(value=1.0):
        return value

    return scaled_by(lambda m: gain()), lambda: setattr(gain, "__defaults__", (3.0,))


def reloaded_function():
    def gain():
        return 1.0

    return scaled_by(lambda m: gain()), lambda: setattr(gain, "__code__", (lambda: 3.0).__code__)


def item_of_a_long_list():
    gains = [[1.0] for _ in range(1000)]
    return scaled_by(lambda m: gains[700][0]), lambda: gains[700].insert(0, 3.0)


def order_of_a_dict():
    gains = {"a": 1.0, "b": 3.0, "c": 0.0}
    return scaled_by(lambda m: next(iter(gains.values()))), lambda: gains.update(a=gains.pop("a"), c=gains.pop("c"))


def type_of_a_number():
    model = scaled_by(lambda m: 3 if m.flag is True else 1, flag=1)
    return model, lambda: setattr(model, "flag", True)


def array():
    gains = np.ones(4)
    return scaled_by(lambda m: float(np.mean(m.gains)), gains=gains), lambda: gains.fill(3)


def shape_of_a_tensor():
    table = torch.zeros(1, 3)
    return scaled_by(lambda m: m.table.shape[0], table=table), table.t_


def context_variable():
    gain = contextvars.ContextVar("gain", default=1.0)
    return scaled_by(lambda m: gain.get()), lambda: gain.set(3.0)


def thread_local():
    local = threading.local()
    return scaled_by(lambda m: getattr(local, "gain", 1.0)), lambda: setattr(local, "gain", 3.0)


def environment():
    return scaled_by(lambda m: float(os.getenv("AUTOQ_TEST_GAIN", "1"))), lambda: os.environ.update(AUTOQ_TEST_GAIN="3")


def cached_settings():
    settings = functools.lru_cache(lambda: types.SimpleNamespace(gain=1.0))
    return scaled_by(lambda m: settings().gain), lambda: setattr(settings(), "gain", 3.0)


def cleared_cache():
    gains = [1.0]
    gain = functools.cache(lambda: gains[0])
    return scaled_by(lambda m: gain()), lambda: (gains.insert(0, 3.0), gain.cache_clear())


def setting_of_torch():
    return scaled_by(lambda m: 1 + 2 * (not torch.backends.mkldnn.enabled)), lambda: torch._C._set_mkldnn_enabled(False)


@pytest.mark.parametrize(
    "case",
    [
        *(module_attribute, global_of_an_installed_library, global_that_hides_a_builtin, import_inside_the_function),
        *(attribute_of_a_base_class, attribute_that_comes_to_hide_the_classes, attribute_that_was_missing),
        *(attribute_by_a_computed_name, attribute_by_a_name_in_a_loop, attribute_through_vars),
        *(attribute_of_a_quantized_layer, property_of_a_slot, special_method, class_of_an_object, closure),
        *(default_argument, reloaded_function, item_of_a_long_list, order_of_a_dict, type_of_a_number, array),
        *(shape_of_a_tensor, context_variable, thread_local, environment, cached_settings, cleared_cache),
        *(setting_of_torch, attribute_in_a_format_string, namespaces_that_are_compared),
    ],
)
def test_a_change_to_what_the_code_reads_takes_effect_and_the_module_stays_fused(case, monkeypatch):
    monkeypatch.setenv("AUTOQ_TEST_GAIN", "1")
    monkeypatch.setattr("colorsys.ONE_THIRD", 1 / 3)
    model, change = case()
    try:
        assert (gain_of(model), reason_of(model), variants_of(model)) == (1, None, 1)
        change()
        assert (gain_of(model), reason_of(model)) == (3, None)
    finally:
        torch._C._set_mkldnn_enabled(True)


def test_what_the_code_does_not_read_needs_no_new_capture():
    model = scaled_by(lambda m: m.gain, gain=float("2"), rng=np.random.default_rng(0), served=0)
    for _ in range(3):
        model.served += 1
        model.gain, model.note = float("2"), object()
        assert gain_of(model.eval()) == 2
    assert variants_of(model) == 1


def test_requests_with_their_own_context_share_a_model_and_are_captured_once_for_each_value():
    gain, local = contextvars.ContextVar("gain"), threading.local()
    model = scaled_by(lambda m: gain.get() * local.sign)

    def serve(number):
        gain.set(1 + number % 3)
        local.sign, local.request = -1, number
        with torch.no_grad():
            return gain_of(model)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(serve, range(12))) == [-1, -2, -3] * 4
    assert variants_of(model) == 3


def _lazily(draw):
    def read(m):
        if m.training:
            return draw()
        return 1

    return read


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: np.random.default_rng(0).random, "random"),
        (lambda: functools.partial(random.Random(0).uniform, 1, 2), "random"),
        (lambda: functools.partial(next, itertools.count(1)), "itertools.count"),
        (lambda: functools.partial(next, (n for n in range(1, 99))), "generator"),
        (lambda: functools.partial(lambda file: int(file.read(1)), io.StringIO("123456")), "StringIO"),
        (lambda: list(range(1, 9)).pop, "keeps state"),
    ],
)
def test_state_that_no_guard_can_see_advances_once_for_each_call(make, reason):
    draw, same = make(), make()
    model = scaled_by(lambda m: draw())
    assert [gain_of(model) for _ in range(4)] == [same() for _ in range(4)]
    assert reason in reason_of(model)
    assert reason_of(scaled_by(_lazily(draw))) is None


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (lambda m: 1 + (time.time() < 0), "time()"),
        (lambda m, table=dict.fromkeys(range(5000), 1): table[0], "5,000 items"),  # noqa: B008
        (lambda m: functools.reduce(getattr, ["inner", "training"], m) + 1, "names that it computes"),
        (lambda m: eval("1"), "eval()"),
    ],
)
def test_what_cannot_be_guarded_is_named_and_the_parts_are_fused(read, reason):
    model = scaled_by(read)
    assert gain_of(model) == 1
    assert reason in reason_of(model)


def test_a_table_keyed_by_the_module_is_not_looked_up_with_a_copy():
    for key in (lambda m: m), id:
        table = {}
        model = scaled_by(lambda m, table=table, key=key: table.get(key(m), 1))
        table[key(model)] = 3
        assert gain_of(model) == 3


@pytest.mark.parametrize(
    ("statement", "count"),
    [
        ("global CALLS; CALLS += 1", "CALLS"),
        ("LOG.append(1)", "len(LOG)"),
        ("log = LOG\n log += [1]", "len(LOG)"),
        ("get_log().append(1)", "len(LOG)"),
        ("[each.append(1) for each in (LOG,)]", "len(LOG)"),
        ("LOG.append(1)\n try: LOG.append(2)\n finally: LOG.pop()", "len(LOG)"),
        ("TABLE['a']['b'] += 1", "TABLE['a']['b']"),
        ("TABLE.get('log').append(1)", "len(LOG)"),
        ("Stats.calls += 1", "Stats.calls"),
        ("get_stats().calls += 1", "Stats.calls"),
        ("setattr(Stats, 'calls', Stats.calls + 1)", "Stats.calls"),
        ("ARRAY[0] += 1", "ARRAY[0]"),
        ("VARIABLE.set(VARIABLE.get() + 1)", "VARIABLE.get()"),
        ("LOCAL.calls = getattr(LOCAL, 'calls', 0) + 1", "LOCAL.calls"),
        ("m.seen.append(1)", "len(model.seen)"),
        ("m.calls = getattr(m, 'calls', 0) + 1", "model.calls"),
        ("m.inner[0].calls = getattr(m.inner[0], 'calls', 0) + 1", "model.inner[0].calls"),
        ("LOGGER.error('called')", "STREAM.getvalue().count('called')"),
        ("STREAM.write('x')", "STREAM.tell()"),
    ],
)
def test_a_side_effect_happens_once_for_each_call(statement, count):
    log, stream, logger = [], io.StringIO(), logging.Logger("guarded")
    logger.addHandler(logging.StreamHandler(stream))
    stats = type("Stats", (), {"calls": 0})
    state = {"CALLS": 0, "LOG": log, "TABLE": {"a": {"b": 0}, "log": log}, "Stats": stats, "ARRAY": np.zeros(1)}
    state |= {"VARIABLE": contextvars.ContextVar("calls", default=0), "LOCAL": threading.local()}
    state |= {"LOGGER": logger, "STREAM": stream, "get_log": lambda: log, "get_stats": lambda: stats}
    read, names = function_in(f"def read(m):\n {statement}\n return 1", **state)
    model = names["model"] = scaled_by(read, seen=[])
    for calls in range(1, 8):
        model(X)
        assert eval(count, names) == calls


def test_a_warning_is_issued_as_often_as_the_filters_ask():
    model = scaled_by(lambda m: warnings.warn("old argument", stacklevel=1) or 1)
    for action, count in ("default", 1), ("always", 3):
        with warnings.catch_warnings(record=True) as caught:
            warnings.resetwarnings()
            warnings.simplefilter(action)
            assert [gain_of(model) for _ in range(3)] == [1, 1, 1]
        assert len(caught) == count


def test_what_is_set_up_on_the_first_call_is_fused_from_the_second():
    def read(m):
        if m.gain is None:
            m.gain = 2
        return m.gain

    ones = functools.cache(lambda: torch.ones(()))
    for model in scaled_by(read, gain=None), scaled_by(lambda m: 2 * ones()):
        assert "keeps state" in reason_of(model)
        assert (reason_of(model), gain_of(model)) == (None, 2)


def test_code_may_read_an_inputs_layout_and_attributes():
    run = lambda m, x: m.fc(x) * getattr(x, "gain", 1) + x.is_contiguous()  # noqa: E731
    model = autoq.quantize(Around(run, fc=nn.Linear(8, 8)), autoq.Choice("weight_only"))
    tagged = X.clone()
    tagged.gain = 3
    for x in X[:1].expand(2, 8), X, tagged, X.repeat(1, 2)[:, ::2]:
        torch.testing.assert_close(model(x), unfused(model, x))


class Forgetful:
    gain = 1

    def __getstate__(self):
        return {}


def _catching(m):
    try:
        return m.inner(X).abs().max().item() * 0 + 3
    except:  # noqa: E722
        return 1


def test_code_that_acts_in_another_way_when_traced_is_not_fused_whole():
    forgetful, marker = Forgetful(), object()
    forgetful.gain = 3
    for model in (
        scaled_by(lambda m: m.held.gain, held=forgetful),
        scaled_by(lambda m: 3 if m.held is marker else 1, held=marker),
        scaled_by(lambda m: 3 if type(m.inner(X).shape[0]) is int else 1),
        scaled_by(_catching),
    ):
        assert [gain_of(model), gain_of(model)] == [3, 3]


def test_arguments_that_are_equal_but_not_alike_do_not_share_a_program():
    model = autoq.quantize(Around(lambda m, x, k: m.fc(x) * len(str(k)), fc=nn.Linear(8, 8)), autoq.Choice("dynamic"))
    for key in 0.0, -0.0, {1: 0}, {True: 0}:
        torch.testing.assert_close(model(X, key), unfused(model, X, key))


def test_an_argument_may_be_the_modules_own():
    run = lambda m, x, shift: m.fc(x) * (3 if shift is m.shift else 1)  # noqa: E731
    model = autoq.quantize(Around(run, fc=nn.Linear(8, 8), shift=torch.ones(8)), autoq.Choice("weight_only"))
    for shift in torch.ones(8), model.shift:
        torch.testing.assert_close(model(X, shift), unfused(model, X, shift))


def test_a_cache_of_the_users_is_left_with_plain_numbers():
    part = functools.cache(lambda size, count: size // count)
    model = autoq.quantize(
        Around(lambda m, x: m.fc(x)[: part(x.shape[0], 2)], fc=nn.Linear(8, 8)), autoq.Choice("dynamic")
    )
    assert [len(model(X)), len(model(X)), variants_of(model)] == [1, 1, 1]
    assert type(part(2, 2)) is int


def test_a_layer_that_is_patched_runs_its_patch():
    model = scaled_by(lambda m: 1)
    model(X)
    model.inner[0].forward = lambda x, stock=model.inner[0].forward: stock(x).clamp(-5, 5)
    model(X)
    assert model(100 * X).abs().max() == 5


def test_a_custom_autograd_function_and_disabled_autocast_are_fused():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x

    def read(m):
        with torch.autocast("cpu", enabled=False):
            return Double.apply(torch.ones(()))

    model = scaled_by(read)
    assert (gain_of(model), reason_of(model)) == (2, None)


def test_a_capture_leaves_a_debuggers_trace_function_in_place():
    model, before = scaled_by(lambda m: m.gain, gain=1), sys.gettrace()
    sys.settrace(debugger := lambda *_: None)
    try:
        assert gain_of(model) == 1
        model.gain = 3
        assert gain_of(model) == 3
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)


def test_a_module_whose_calls_keep_differing_settles_on_its_parts(monkeypatch):
    captures, capture = [], fused.capture
    monkeypatch.setattr(fused, "capture", lambda *args: captures.append(1) or capture(*args))
    model = scaled_by(lambda m: m.gain)
    for gain in range(1, 400):
        model.gain = gain
        assert gain_of(model) == gain
    assert reason_of(model) == "its calls keep differing"
    assert variants_of(model) == 0
    assert len(captures) <= 26


def test_a_module_that_caches_by_its_tensors_is_not_captured_again_and_again(monkeypatch):
    doubled = functools.lru_cache(maxsize=1)(lambda x: 2 * x)
    model = autoq.quantize(Around(lambda m, x: m.fc(doubled(x + 1)), fc=nn.Linear(8, 8)), autoq.Choice("weight_only"))
    torch.testing.assert_close(model(X), unfused(model, X))
    monkeypatch.setattr("autoq.capture.fused.capture", lambda *_: pytest.fail("it was captured again"))
    torch.testing.assert_close(model(X + 1), unfused(model, X + 1))
