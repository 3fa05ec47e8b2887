"""Makes the examples' further files from XQuAD, in DATA/tasks. The speech takes espeak-ng."""

import json
import subprocess
from pathlib import Path

import pandas as pd

from experiments import setups

_SPOKEN = 56


def main(data: Path) -> None:
    (folder := data / "tasks").mkdir(exist_ok=True)
    articles = json.loads((data / "xquad/xquad.en.json").read_bytes())["data"]
    rows = [(q["question"], p["context"], a["title"]) for a in articles for p in a["paragraphs"] for q in p["qas"]]
    table = pd.DataFrame(rows, columns=["question", "context", "title"])
    table.to_csv(folder / "passages.csv", index=False)
    # A pair's label is 2 for questions on one paragraph, 1 for one article and 0 otherwise.
    others = [table.iloc[(row + (1, 9, 60)[row % 3]) % len(table)] for row in range(len(table))]
    pairs = [
        (own.question, other.question, int(own.context == other.context) + int(own.title == other.title))
        for own, other in zip(table.itertuples(), others, strict=True)
    ]
    pd.DataFrame(pairs, columns=["first", "second", "label"]).to_csv(folder / "pairs.csv", index=False)
    said = {f"{row}.wav": text for row, text in enumerate(table["question"][:: len(table) // _SPOKEN][:_SPOKEN])}
    for name, text in said.items():
        subprocess.run(
            ["espeak-ng", "-v", "en-us", "-s", "150", "-w", folder / name], input=text, text=True, check=True
        )
    pd.DataFrame(said.items(), columns=["audio", "label"]).to_csv(folder / "speech.csv", index=False)


if __name__ == "__main__":
    main(setups.arguments(__doc__).parse_args().data)
