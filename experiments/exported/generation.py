"""Generation by an exported folder, in a process with no torch, against the torch model's `generate`."""

import importlib
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import autoq
from autoq.measure.latency import interleave
from autoq.models.caller import Caller
from autoq.runtimes.engine.folder import drafted
from autoq.runtimes.engine.model import Notes
from autoq.runtimes.engine.writer import write_engine
from autoq.runtimes.tracing import Flat

CHECKPOINTS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "t5-small": "google-t5/t5-small"}
HEADING = (
    "| Model | Prompts | New tokens | Rows with the same tokens | Delivered | Exported | Speed-up |",
    "|---" * 7 + "|",
)

_NEW_TOKENS = 64
_TEXTS = (
    "Why is the sky blue?",
    "Tell me how a river finds its way from the mountains to the sea, and what it carries with it.",
    "Name three fruits.",
)


def _model_and_prompts(checkpoint: str) -> tuple[Any, Any]:
    """And a function from texts to a batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    if transformers.AutoConfig.from_pretrained(checkpoint).is_encoder_decoder:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint, dtype=torch.float32)
        return model, lambda texts: tokenizer(
            [f"translate English to German: {text}" for text in texts], padding=True, return_tensors="pt"
        )
    tokenizer.padding_side = "left"
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    return model, lambda texts: tokenizer.apply_chat_template(
        [[{"role": "user", "content": text}] for text in texts],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    )


def _without_torch(folder: Path, calls: list[dict[str, Any]]) -> list[list[list[int]]]:
    (file := folder.with_suffix(".json")).write_text(json.dumps(calls, default=torch.Tensor.tolist))
    return json.loads(
        subprocess.check_output([sys.executable, "-I", Path(__file__).with_name("generate.py"), folder, file])
    )


def rows(name: str, folder: Path, threads: int, seconds: float) -> list[str]:
    """Of the table. With no `seconds`, nothing is timed."""
    model, batch_of = _model_and_prompts(CHECKPOINTS[name])
    model = autoq.quantize(model.eval(), autoq.Choice("dynamic", per_token=True))
    one, several = dict(batch_of(_TEXTS[:1])), dict(batch_of(_TEXTS))
    ids = several["input_ids"]
    example = {"input_ids": ids} | ({"decoder_input_ids": ids[:, :5]} if model.config.is_encoder_decoder else {})
    with drafted(folder) as draft:
        written = write_engine(draft, Flat(model, Caller(), example), [example], [example], Notes(None, None, None, {}))
    if isinstance(written.generation, str):
        return [f"| {name} | | It cannot generate, since {written.generation} | | | | |"]

    cases = {"one": one, "three, padded": several, "one, four beams": one | {"num_beams": 4}}
    calls = [call | {"max_new_tokens": _NEW_TOKENS} for call in cases.values()]
    sys.path.append(str(folder))
    lines = []
    with importlib.import_module("autoq_runtime").load(folder, threads=threads) as served:
        for case, call, found in zip(cases, calls, _without_torch(folder, calls), strict=True):
            in_torch = partial(model.generate, **call, do_sample=False)
            expected = in_torch().tolist()
            same = sum(ours == theirs for ours, theirs in zip(found, expected, strict=True))
            new_tokens = len(expected[0]) - (1 if model.config.is_encoder_decoder else call["input_ids"].shape[1])
            times = "| |"
            if seconds:
                laps = interleave([in_torch, partial(served.generate, **call)], seconds, (3, 21), settle=True)
                delivered, exported = np.median(laps, axis=1) * 1e3
                times = f"{delivered:.0f} | {exported:.0f} | {delivered / exported:.2f}"
            lines.append(f"| {name} | {case} | {new_tokens} | {same} of {len(expected)} | {times} |")
    return lines
