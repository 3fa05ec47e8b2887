"""Start to finish, each in a new process: autoq against NNCF's accuracy control, on the same rows and budget.

autoq's time includes its verdict on the holdout. NNCF never sees the holdout, and is given its graph for free.
Its model is run both in OpenVINO's own choice of precision and in float32, in which NNCF judged it.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from torch import nn

import autoq
from autoq.config import Config
from autoq.measure.outputs import scored_outputs
from autoq.models.batches import target_of
from autoq.runtimes.onnx.model import import_openvino
from autoq.search.setup import Setup
from experiments import setups
from experiments.peers.on_onnx import Nncf, OnOpenVino, arrays, converted, exported, nncf_settings_for_this_cpu
from experiments.search.arguments import arguments


def run_nncf(config: Config, exports: Path, folder: Path) -> None:
    """For a classifier whose metric is accuracy or agreement."""
    openvino = import_openvino()
    import nncf

    def score(compiled, items):
        right = [compiled(inputs)[0].argmax(1) == wanted for inputs, wanted in items]
        return float(np.concatenate(right).mean()), [float(rows.mean()) for rows in right]

    with setups.setup_for(config) as setup:
        peer = Nncf(setup, exports)
        model = converted(exported(peer))
        batches = setup.splits.validation.sample(setup.terms.validation_rows)[0]
        if config.metric == "agreement":
            answers = [scored_outputs(setup.caller(setup.builder.float_model, batch))[0].argmax(1) for batch in batches]
        else:
            answers = [target_of(batch) for batch in batches]
        items = [(arrays(batch), wanted.numpy()) for batch, wanted in zip(batches, answers, strict=True)]
        quantized = nncf.quantize_with_accuracy_control(
            model,
            nncf.Dataset(list(setup.splits.calibration), arrays),
            nncf.Dataset(items, lambda item: item[0]),
            score,
            max_drop=config.budget.absolute,
            preset=nncf.QuantizationPreset.MIXED,  # as it advises for activations other than ReLU
            model_type=None if peer.convolutional else nncf.ModelType.TRANSFORMER,
            advanced_quantization_parameters=nncf_settings_for_this_cpu(),
        )
        openvino.save_model(quantized, folder / "nncf.xml", compress_to_fp16=False)


def wall_time(command: list[str], folder: Path, limit: float) -> float | None:
    """None if it was stopped at the limit. Only a finished run is kept."""
    record = folder / "seconds.json"
    if not record.exists():
        shutil.rmtree(folder, ignore_errors=True)  # or autoq would go on from its stored trials
        folder.mkdir(parents=True)
        start = time.perf_counter()
        try:
            status = subprocess.run([sys.executable, "-m", *command], timeout=limit).returncode
        except subprocess.TimeoutExpired:
            return None
        if status not in (0, 3):
            raise SystemExit(f"{command[0]} failed")
        record.write_text(json.dumps(time.perf_counter() - start))
    return json.loads(record.read_text())


def nncf_models(setup: Setup, file: Path, precision: str | None) -> tuple[OnOpenVino, list[OnOpenVino]]:
    """One to score, and those to time: with free shapes and, if one batch is timed, compiled for its shape."""
    free = OnOpenVino(file, precision)
    if len(setup.workload.batches) > 1:
        return free, [free]
    fixed = import_openvino().Core().read_model(file)
    fixed.reshape({name: list(array.shape) for name, array in arrays(setup.workload.example).items()})
    return free, [free, OnOpenVino(fixed, precision)]


def report(setup: Setup, entrants: dict[str, tuple[nn.Module, list[nn.Module]]]) -> None:
    eager_model, holdout = setup.builder.float_model, setup.holdout()
    timed = [model for _, models in entrants.values() for model in models]
    _, (eager, *timings) = setup.workload.race(eager_model, [eager_model, *timed], 4, (7, 21), True)
    times = {model: timing.value for model, timing in zip(timed, timings, strict=True)}
    for name, (scored, models) in entrants.items():
        speedup = eager.value / min(times[model] for model in models)
        print(f"{name}: {speedup:.2f}× eager float, holdout drop {holdout.score(scored).drop:.4f}", flush=True)


def main(name: str, data: Path, cache: Path, overrides: list[str], limit: float) -> None:
    config = setups.config(name, data, *overrides)
    ours, theirs = (cache.resolve() / f"{tool}-{name}-{config.budget.absolute}" for tool in ("autoq", "nncf"))
    settings = [f"--set={own}" for own in setups.settings(name, data, *overrides)]
    tune = ["autoq", "tune", str(setups.HERE / name / "config.yaml"), *settings, f"--set=output={ours}"]
    control = [__spec__.name, name, f"--data={data}", f"--cache={cache}", f"--only-nncf={theirs}", *settings]
    with setups.setup_for(config) as setup:
        (cache / name).mkdir(parents=True, exist_ok=True)
        converted(exported(Nncf(setup, cache / name)))
        our_seconds, their_seconds = wall_time(tune, ours, limit), wall_time(control, theirs, limit)
        entrants = {}
        if our_seconds:
            model = autoq.load(ours / "model")
            entrants[f"{name}, autoq in {our_seconds:.0f} s"] = model, [model]
        for precision in (None, "f32") if their_seconds else ():
            label = f"{name}, NNCF in {their_seconds:.0f} s, run in {precision or 'the default precision'}"
            entrants[label] = nncf_models(setup, theirs / "nncf.xml", precision)
        for tool, seconds in ("autoq", our_seconds), ("NNCF", their_seconds):
            if not seconds:
                print(f"{name}, {tool}: stopped after {limit:g} s with no model")
        report(setup, entrants)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("models", nargs="*", default=["sst2", "mobilenetv3_small"])
    parser.add_argument("--limit", type=float, default=180, help="seconds, after which either tool is stopped")
    parser.add_argument("--only-nncf", type=Path, metavar="FOLDER", help="run NNCF alone, and write its model there")
    args = parser.parse_args()
    for name in args.models:
        if args.only_nncf:
            run_nncf(setups.config(name, args.data, *args.overrides), args.cache / name, args.only_nncf)
        else:
            main(name, args.data, args.cache, args.overrides, args.limit)
