"""Tunes ModernBERT from its config, and times the saved model beside ONNX Runtime's float one.

The tune and the ONNX file are kept in the cache, so a second run only times them.
"""

import logging
import warnings

import autoq
from autoq.quant import machine
from experiments import setups
from experiments.peers.__main__ import milliseconds, tuned
from experiments.peers.on_onnx import OnnxRuntimeFloat

_SECONDS, _LEAST_ROUNDS = 5, 7


def main() -> None:
    parser = setups.arguments(__doc__)
    parser.add_argument("--set", action="append", default=[], help="a config override")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    folder = args.cache / "modernbert"
    config = setups.config("modernbert", args.data, f"output={folder}", *args.set)
    if not (folder / "model").exists():
        tuned(config)
    with setups.setup_for(config) as setup:
        peer = OnnxRuntimeFloat(setup, folder).build(None, ()).model
        models = {"ONNX Runtime float": peer, "autoq": autoq.load(folder / "model")}
        shape = tuple(setup.workload.example["input_ids"].shape)
        theirs, ours = milliseconds(setup, models, shape, _SECONDS, _LEAST_ROUNDS).values()
    print(f"\n{shape[0]}×{shape[1]} tokens on {machine.cpu()}")
    print(f"ONNX Runtime float {theirs:.1f} ms, autoq {ours:.1f} ms: {theirs / ours:.2f}×")


if __name__ == "__main__":
    main()
