"""transformers' architectures are the same models fused and unfused, in real int8 and 4 bits.

Each is tried in one mode, and a few are decoded. With FULL_SWEEP set, as by `make fuzz`, all are in every mode.
"""

import copy
import itertools
import os

import pytest
import torch
import transformers as hf
from quant.architectures import DECODERS, NAMES, architecture

import autoq
from autoq.quant.kernels.engine import engine
from tests.fuzz.rounding import first_difference, noisy
from tests.fuzz.verdict import check_forms, reported

pytestmark = [
    pytest.mark.skipif(engine() is None, reason="no engine"),
    pytest.mark.filterwarnings("ignore:.*stay in float"),
]
MODES = {
    "dynamic": autoq.Choice("dynamic"),
    "static": autoq.Choice("static", "minmax"),
    "4-bit": autoq.Choice("dynamic", weight_bits=4, group_size=32),
    "5-bit": autoq.Choice("dynamic", weight_bits=5, group_size=32),
    "weight-only": autoq.Choice("weight_only"),
    "4-bit-weight-only": autoq.Choice("weight_only", weight_bits=4, group_size=32),
}
# All others are one native call. These have steps that only torch runs, wav2vec2 with float activations alone.
SPLIT = {"mamba2", "mixtral", "wav2vec2"}
WRITTEN_OUT_ATTENTION = ["bert", "gpt2", "llama", "gemma3_text", "t5"]


def cases(names, quick):
    if "FULL_SWEEP" in os.environ:
        return list(itertools.product(names, MODES))
    return list(zip(quick, itertools.cycle(MODES), strict=False))


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        return tensors_in(list(value.values()))
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    is_cache = type(value).__module__ == hf.Cache.__module__ and not isinstance(value, type)
    return tensors_in(vars(value)) if is_cache else []


class Pair:
    """One architecture, fused and unfused."""

    def __init__(self, name, mode, attention=None):
        model, self.batch = architecture(name, attn_implementation=attention)
        # As they are made, biases are zero, and weights so small that attention is nearly an average.
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.05 * torch.randn_like(parameter)
            elif parameter.dim() == 2:
                parameter *= 0.1 / parameter.std().clamp(min=0.02, max=0.1)
        plan = autoq.Plan({"": MODES[mode]}, {"int8_residuals": False})
        calibration = [self.batch(4, 9)] if mode == "static" else None
        self.fused, self.unfused = (autoq.quantize(model, plan, calibration, fuse=fuse) for fuse in (True, False))
        self.row_errors = []

    def call(self, inputs):
        """Returns the fused model's output and report. The unfused one starts from a copy of the same cache."""
        before = copy.deepcopy(inputs)
        output, report = reported(self.fused, **inputs)

        def unfused():
            return tensors_in(self.unfused(**copy.deepcopy(before)))

        def rerun(seed):
            with noisy(self.unfused, seed):
                return unfused()

        found, expected = tensors_in(output), unfused()
        check_forms(found, expected)
        assert first_difference(found, expected, rerun) is None
        ours, theirs = found[0].flatten(1), expected[0].flatten(1)
        self.row_errors += ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).tolist()
        return output, report

    def many_rows_are_exact(self):
        """In a deep model, noise flips a code in most rows and so loosens them. Real rounding flips far fewer."""
        return sum(error < 1e-4 for error in self.row_errors) >= len(self.row_errors) // 4


def assert_fused(name, report):
    if name in SPLIT:
        assert any(part.get("native_calls") for part in report), report
    else:
        assert [(part["module"], part.get("native_calls")) for part in report] == [("", 1)], report


@torch.no_grad()
def check_forward(name, mode, attention=None):
    pair = Pair(name, mode, attention)
    for rows, length in (1, 7), (5, 4), (3, 21):
        _, report = pair.call(pair.batch(rows, length))
        assert_fused(name, report)
    assert pair.many_rows_are_exact()


@pytest.mark.parametrize(("name", "mode"), cases(NAMES, NAMES))
def test_an_architecture_is_fused_and_is_the_same_model(name, mode):
    check_forward(name, mode)


@pytest.mark.parametrize(("name", "mode"), cases(WRITTEN_OUT_ATTENTION, WRITTEN_OUT_ATTENTION))
def test_so_it_is_with_attention_written_out(name, mode):
    check_forward(name, mode, "eager")


@pytest.mark.parametrize(
    ("name", "mode"), cases(DECODERS, ["gemma3_text", "phi3", "llama", "mamba2", "t5", "gpt2", "whisper", "exaone4"])
)
@torch.no_grad()
def test_each_step_of_decoding_gives_the_same_logits_and_cache(name, mode):
    """It goes from within the sliding windows of 6 tokens to well past them, with a prompt that is padded."""
    pair = Pair(name, mode)
    has_encoder = pair.fused.config.is_encoder_decoder
    tokens = "decoder_input_ids" if has_encoder else "input_ids"
    inputs = pair.batch(2, 3) | {"use_cache": True}
    if has_encoder:
        source = {key: x for key, x in inputs.items() if key in ("input_ids", "input_features", "attention_mask")}
        inputs["encoder_outputs"] = pair.fused.get_encoder()(**source)
    else:
        inputs["attention_mask"] = torch.tensor([[1, 1, 1], [0, 1, 1]])
    for _ in range(9):
        output, report = pair.call(inputs)
        (cache,) = (value for value in output.values() if isinstance(value, hf.Cache))
        inputs |= {tokens: torch.randint(3, 100, (2, 1)), "cache": cache}
        if not has_encoder:
            inputs["attention_mask"] = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    if name != "mamba2":  # it writes into its cache, and so runs its own code
        assert_fused(name, report)
    assert pair.many_rows_are_exact()
