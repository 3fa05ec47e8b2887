"""MiniLM through `encode`: the retrieval example's model against sentence-transformers' own back ends, in one run."""

import json
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sentence_transformers import SentenceTransformer
from sklearn.metrics import ndcg_score

import autoq
from autoq.measure.latency import interleave
from autoq.quant import machine
from experiments import setups
from experiments.tasks.__main__ import config_for, facts_of, holdout_of


def main() -> None:
    parser = setups.arguments(__doc__)
    parser.add_argument(
        "--python", required=True, help="one that has sentence-transformers[onnx,openvino] and datasets"
    )
    args = parser.parse_args()
    facts_of(config := config_for("retrieval", args.data, args.cache))
    torch.set_num_threads(2)
    questions, contexts = zip(*(row.inputs for row in holdout_of(config)), strict=True)
    passages = list(dict.fromkeys(contexts))
    relevant = np.array(contexts)[:, None] == np.array(passages)
    command = [args.python, "-P", Path(__file__).with_name("back_ends.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as other:
        calibration = pd.read_csv(args.data / "tasks/passages.csv")[:300]
        recipe = "avx512_vnni" if machine.has("avx512_vnni") else "avx512" if machine.has("avx512_f") else "avx2"
        settings = {"model": config.model.huggingface, "folder": str(args.cache / "back-ends"), "recipe": recipe}
        texts = [*calibration["context"].unique(), *calibration["question"]]
        print(json.dumps(settings | {"calibration": texts}), file=other.stdin)

        def there(kind: str, texts: Any, wanted: bool = False) -> Any:
            print(json.dumps([kind, texts, wanted]), file=other.stdin)
            return json.loads(other.stdout.readline())

        def here(model: Any, texts: Any, wanted: bool = False) -> Any:
            return model.encode(list(texts), batch_size=32)

        entrants = {
            "Float": partial(here, SentenceTransformer(config.model.huggingface)),
            "ONNX int8": partial(there, "onnx"),
            "OpenVINO int8": partial(there, "openvino"),
            "autoq": partial(here, autoq.load(Path(config.output, "model"))),
        }
        scores = [
            ndcg_score(relevant, np.array(own(questions, True)) @ np.array(own(passages, True)).T, k=10)
            for own in entrants.values()
        ]
        rates = []
        for texts in questions[:256], passages[:32]:
            times = interleave([partial(own, texts) for own in entrants.values()], 20, (7, 31), settle=True)
            rates.append(len(texts) / np.median(times / times[0], 1) / np.median(times[0]))
        other.stdin.close()
    print("| | nDCG at 10 | Questions a second | Paragraphs a second |\n|---|---|---|---|")
    for name, score, short, long in zip(entrants, scores, *rates, strict=True):
        print(f"| {name} | {score:.4f} | {short:,.0f} | {long:,.1f} |")


if __name__ == "__main__":
    main()
