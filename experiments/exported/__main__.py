"""Exported engines against the models that they came from: outputs from NumPy and from C, speed, and footprint.

The inputs are random, since neither equality nor speed depends on them. DistilBERT also gets the footprint's figures.
The models that generate get a table of their own.
"""

import argparse
import importlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

import autoq
from autoq.measure.latency import interleave
from autoq.models.batches import named_tensors, relative_error
from autoq.models.caller import Caller
from autoq.quant import machine
from autoq.runtimes.engine import probes
from autoq.runtimes.engine.folder import drafted
from autoq.runtimes.engine.model import Notes
from autoq.runtimes.engine.writer import write_engine
from autoq.runtimes.tracing import Flat
from experiments.exported import footprint, generation
from experiments.zoo import models

HERE = Path(__file__).parent
TRAINED = ("distilbert", "minilm", "resnet-50")
_BURST = 4  # calls in a row, so that most of them find their threads awake


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.exported", description=__doc__)
    parser.add_argument(
        "models", nargs="*", help=f"by default {', '.join([*TRAINED, *generation.CHECKPOINTS])} and the zoo"
    )
    parser.add_argument("--seconds", type=float, default=2, help="of timing for each model and size")
    parser.add_argument("--starts", type=int, default=7, help="cold starts of each runtime")
    parser.add_argument("--threads", type=int, default=2)
    return parser.parse_args()


def _tokens(rows: int, length: int) -> dict[str, Tensor]:
    """Each row after the first has more padding."""
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] * length // (2 * rows)
    return {"input_ids": torch.randint(1000, 20000, (rows, length)) * mask, "attention_mask": mask.long()}


def _model_and_batches(name: str) -> tuple[nn.Module, list[Any]]:
    if name in models.ZOO:
        return models.build(name)
    if name == "resnet-50":
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        return model, [{"pixel_values": torch.randn(1, 3, 224, 224)} for _ in range(3)]
    batches = [_tokens(1, 128), _tokens(8, 64), _tokens(3, 17)]
    if name == "distilbert":
        checkpoint = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        return transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint), batches
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"), batches


def _cases(flat: Flat, batches: list[Any]) -> list[probes.Inputs]:
    """Where the batches have one shape, also two rows, and half the length or the height if the model takes that."""
    cases = list({tuple(x.shape for x in inputs): inputs for inputs in map(flat.tensors, batches)}.values())
    if len(cases) > 1:
        return cases
    (first,) = cases
    axes = ((0, 2 if first[0].dim() == 4 else 1),)
    halved = probes.resized(first, axes, probes.size_along(first, axes) // 2)
    return [first, probes.resized(first, ((0, 0),), 2), halved]


def _from_numpy(folder: Path, files: list[Path]) -> bytes:
    return subprocess.check_output([sys.executable, "-I", HERE / "answer.py", folder, *files])


def _from_c(folder: Path, files: list[Path]) -> bytes:
    program = folder / "answer"
    if not program.exists():
        linking = [f"-L{folder}/lib", "-lautoq", f"-Wl,-rpath,{folder}/lib"]
        subprocess.check_call(["cc", HERE / "answer.c", f"-I{folder}/include", *linking, "-o", program])
    return subprocess.check_output([program, folder / "model.autoq", *files])


def _input_file(path: Path, x: Tensor) -> Path:
    """The rank and the sizes as int64, and then the values."""
    path.write_bytes(np.array([x.dim(), *x.shape], np.int64).tobytes() + x.numpy().tobytes())
    return path


def _repeated(call: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: [call() for _ in range(_BURST)]


def _compare(name: str, flat: Flat, served: Any, folder: Path, inputs: probes.Inputs, seconds: float) -> None:
    arrays, shape = [x.numpy() for x in inputs], "×".join(map(str, inputs[0].shape))
    try:
        served(*arrays)
    except ValueError as error:
        print(f"| {name} | {shape} | not taken: {error} | | | | |", flush=True)
        return
    expected = torch.cat([y.flatten() for y in named_tensors(flat.call(inputs)).values()])
    files = [_input_file(folder / f"input-{place}", x) for place, x in enumerate(inputs)]
    answers = [np.frombuffer(run(folder, files), np.float32) for run in (_from_numpy, _from_c)]
    errors = " | ".join(f"{relative_error(torch.tensor(answer), expected):.1g}" for answer in answers)
    calls = [_repeated(partial(flat.call, inputs)), _repeated(partial(served, *arrays))]
    rounds = (5, 51) if seconds else (1, 1)
    delivered, engine = np.median(interleave(calls, seconds, rounds, settle=True), axis=1) * 1e3 / _BURST
    print(f"| {name} | {shape} | {errors} | {delivered:.2f} | {engine:.2f} | {delivered / engine:.2f} |", flush=True)


@torch.no_grad()
def main() -> None:
    arguments = _arguments()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(f"{machine.cpu()}, {arguments.threads} threads. Differences are relative L2, and times in ms.\n")
    print(
        "| Model | Input | NumPy differs by | C differs by | Delivered | Exported | Speed-up |",
        "|---" * 7 + "|",
        sep="\n",
    )
    footprints, generations = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models or (*TRAINED, *models.ZOO, *generation.CHECKPOINTS):
            if name in generation.CHECKPOINTS:
                generations += generation.rows(name, Path(scratch, name), arguments.threads, arguments.seconds)
                continue
            model, batches = _model_and_batches(name)
            flat = Flat(autoq.quantize(model.eval(), autoq.Choice("static"), batches), Caller(), batches[0])
            try:
                with drafted(folder := Path(scratch, name)) as draft:
                    write_engine(draft, flat, batches, batches, Notes(None, None, None, {}))
            except autoq.InputError as error:
                print(f"| {name} | | {error} | | | | |", flush=True)
                continue
            sys.path.append(str(folder))  # every folder has the same runtime
            with importlib.import_module("autoq_runtime").load(folder, threads=arguments.threads) as served:
                for inputs in _cases(flat, batches):
                    _compare(name, flat, served, folder, inputs, arguments.seconds)
            if name == "distilbert":
                footprints = footprint.table(model, batches[0], folder, arguments.threads, arguments.starts)
    print("", *footprints, sep="\n")
    if generations:
        print("", *generation.HEADING, *generations, sep="\n")


if __name__ == "__main__":
    main()
