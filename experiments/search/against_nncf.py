"""Start to finish, each in a new process: autoq against NNCF's accuracy control, on the same rows and budget.

autoq's time includes its verdict on the holdout. NNCF's includes the export to ONNX, and it never sees the holdout.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import autoq
from autoq.config import Config
from autoq.measure.outputs import scored_outputs
from autoq.models.batches import target_of
from autoq.runtimes.onnx.model import import_openvino
from experiments import setups
from experiments.peers.on_onnx import Nncf, OnOpenVino, arrays, exported
from experiments.search.arguments import arguments


def run_nncf(config: Config, folder: Path) -> None:
    """For a classifier whose metric is accuracy or agreement."""
    import nncf

    def score(compiled, items):
        right = [compiled(inputs)[0].argmax(1) == wanted for inputs, wanted in items]
        return float(np.concatenate(right).mean()), [float(rows.mean()) for rows in right]

    with setups.setup_for(config) as setup:
        openvino, peer = import_openvino(), Nncf(setup, folder)
        model = openvino.Core().read_model(exported(peer))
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
            model_type=None if peer.convolutional else nncf.ModelType.TRANSFORMER,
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


def main(name: str, data: Path, cache: Path, overrides: list[str], limit: float) -> None:
    config = setups.config(name, data, *overrides)
    ours, theirs = (cache / f"{tool}-{name}-{config.budget.absolute}" for tool in ("autoq", "nncf"))
    settings = [f"--set={own}" for own in setups.settings(name, data, *overrides)]
    commands = {
        ours: ["autoq", "tune", str(setups.HERE / name / "config.yaml"), *settings, f"--set=output={ours}"],
        theirs: [__spec__.name, name, f"--data={data}", f"--cache={theirs}", "--only-nncf", *settings],
    }
    seconds = {folder: wall_time(command, folder, limit) for folder, command in commands.items()}
    with setups.setup_for(config) as setup:
        models = {
            folder: OnOpenVino(folder / "nncf.xml") if folder is theirs else autoq.load(folder / "model")
            for folder, took in seconds.items()
            if took
        }
        eager_model, holdout = setup.builder.float_model, setup.holdout()
        _, (eager, *timings) = setup.workload.race(eager_model, [eager_model, *models.values()], 4, (7, 21), True)
        for (folder, model), timing in zip(models.items(), timings, strict=True):
            print(
                f"{folder.name}: {seconds[folder]:.0f} s, {eager.value / timing.value:.2f}× eager float, "
                f"holdout drop {holdout.score(model).drop:.4f}"
            )
    for folder in seconds.keys() - models.keys():
        print(f"{folder.name}: stopped after {limit:g} s with no model")


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("models", nargs="*", default=["sst2", "mobilenetv3_small"])
    parser.add_argument("--limit", type=float, default=180, help="seconds, after which either tool is stopped")
    parser.add_argument("--only-nncf", action="store_true", help="run NNCF alone, and write its model to --cache")
    args = parser.parse_args()
    for name in args.models:
        if args.only_nncf:
            run_nncf(setups.config(name, args.data, *args.overrides), args.cache)
        else:
            main(name, args.data, args.cache, args.overrides, args.limit)
