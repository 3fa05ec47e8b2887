"""DistilBERT on SST-2, start to finish: autoq against NNCF's accuracy-aware quantization."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import autoq
from autoq.measure.latency import interleave
from autoq.models.batches import inputs_of
from autoq.runtimes.onnx.model import import_openvino
from experiments import setups
from experiments.peers.on_onnx import Nncf, OnOpenVino, arrays, exported

LIMIT = 20 * 60


def run_nncf(data: Path, drop: float, folder: Path) -> None:
    import nncf

    def accuracy(compiled, batches):
        right = [compiled(arrays(batch))[0].argmax(1) == batch["labels"].numpy() for batch in batches]
        return float(np.concatenate(right).mean()), [float(rows.mean()) for rows in right]

    with setups.setup_for(setups.config("sst2", data)) as setup:
        openvino = import_openvino()
        model = openvino.Core().read_model(exported(Nncf(setup, folder)))
        calibration, validation = (
            nncf.Dataset(list(split), arrays) for split in (setup.splits.calibration, setup.splits.validation)
        )
        quantized = nncf.quantize_with_accuracy_control(
            model, calibration, validation, accuracy, max_drop=drop, model_type=nncf.ModelType.TRANSFORMER
        )
        openvino.save_model(quantized, folder / "nncf.xml", compress_to_fp16=False)


def wall_time(command: list[str], folder: Path) -> float | None:
    """None if it was stopped at the limit."""
    record = folder / "seconds.json"
    if not record.exists():
        folder.mkdir(parents=True, exist_ok=True)
        start = time.perf_counter()
        try:
            status = subprocess.run([sys.executable, "-m", *command], timeout=LIMIT).returncode
            if status not in (0, 3):
                raise SystemExit(f"{command[0]} failed")
            record.write_text(json.dumps(time.perf_counter() - start))
        except subprocess.TimeoutExpired:
            record.write_text("null")
    return json.loads(record.read_text())


def main(data: Path, cache: Path, drops: list[float]) -> None:
    seconds = {}
    for drop in drops:
        folder = cache / f"autoq-{drop}"
        overrides = setups.settings(
            "sst2", data, f"budget.absolute={drop}", f"output={folder}", f"tracking.uri=sqlite:///{folder}/mlflow.db"
        )
        seconds[folder] = wall_time(
            ["autoq", "tune", str(setups.HERE / "sst2/config.yaml"), *(f"--set={o}" for o in overrides)], folder
        )
        folder = cache / f"nncf-{drop}"
        seconds[folder] = wall_time([__spec__.name, f"--data={data}", f"--cache={folder}", f"--nncf={drop}"], folder)
    with setups.setup_for(setups.config("sst2", data)) as setup:
        start = time.perf_counter()
        for batch in (*setup.splits.validation, *setup.splits.holdout):
            setup.builder.float_model(**inputs_of(batch)[1])
        one_pass = time.perf_counter() - start
        print(f"One eager float pass over validation and holdout: {one_pass:.0f} s")
        models = {
            folder: OnOpenVino(folder / "nncf.xml") if folder.name.startswith("nncf") else autoq.load(folder / "model")
            for folder, took in seconds.items()
            if took
        }
        calls = [setup.caller.bind(m, setup.workload.example) for m in (setup.builder.float_model, *models.values())]
        timed = interleave(calls, 0, (21, 21), settle=True)
        speedups = dict(zip(models, np.median(timed[0] / timed[1:], 1), strict=True))
        holdout = setup.holdout()
        for folder, took in seconds.items():
            if took:
                drop = holdout.score(models[folder]).drop
                print(
                    f"{folder.name}: {took:.0f} s = {took / one_pass:.1f} passes, "
                    f"{speedups[folder]:.2f}× eager float, holdout drop {drop:.4f}"
                )
            else:
                print(f"{folder.name}: stopped after {LIMIT} s with no model")


if __name__ == "__main__":
    parser = setups.arguments(__doc__)
    parser.add_argument("--drops", type=float, nargs="+", default=[0.01, 0.001])
    parser.add_argument("--nncf", type=float, help="run only NNCF, at this drop")
    args = parser.parse_args()
    if args.nncf:
        run_nncf(args.data, args.nncf, args.cache)
    else:
        main(args.data, args.cache, args.drops)
