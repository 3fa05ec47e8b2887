"""The SST-2 experiment through `autoq.Tuner`, with DataLoaders. Its argument is the folder of the three TSV files."""

import csv
import sys

import pandas as pd
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import autoq

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(NAME)


def collate(rows: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
    texts, labels = zip(*rows, strict=True)
    return {**tokenizer(list(texts), padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}


def loader(split: str, limit: int | None = None) -> DataLoader:
    table = pd.read_csv(f"{sys.argv[1]}/{split}.tsv", sep="\t", quoting=csv.QUOTE_NONE, na_filter=False, nrows=limit)
    rows = sorted(zip(table["sentence"], table["label"], strict=True), key=lambda row: len(row[0]))
    return DataLoader(rows, batch_size=16, collate_fn=collate)


result = autoq.Tuner(
    AutoModelForSequenceClassification.from_pretrained(NAME),
    calibration=loader("calibration", 256),
    validation=loader("validation"),
    holdout=loader("holdout"),
    metric="accuracy",
    budget=autoq.Budget(absolute=0.01),
    latency=autoq.Latency(tokenizer("a fine film " * 60, max_length=128, truncation=True, return_tensors="pt"), 2),
    experiment="sst2",
    progress=True,
).tune()
print(result)
result.save("out/sst2-api/model")
