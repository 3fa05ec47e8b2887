"""A real checkpoint reaches a verdict on each runtime, and its saved model answers single rows and batches alike."""

import itertools

import pytest
import small
import torch
from transformers import AutoModel, AutoTokenizer

import autoq
from autoq import runtimes
from autoq.models.batches import relative_error

pytestmark = pytest.mark.checkpoint
NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = (
    ["The film", "Her second novel", "This small hotel by the harbour", "Dinner"],
    ["was", "never seemed", "turned out, after a slow start, to be"],
    ["wonderful.", "a waste of an evening.", "far better than the reviews had said.", "dull."],
)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The tests' own process stays offline."""
    folder = tmp_path_factory.mktemp("checkpoint")
    files = ["config.json", "model.safetensors", "tokenizer*", "vocab.txt", "special_tokens_map.json"]
    download = f"snapshot_download({NAME!r}, local_dir={str(folder)!r}, allow_patterns={files!r})"
    small.python(f"from huggingface_hub import snapshot_download; {download}", HF_HUB_OFFLINE="0")
    return AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("runtime", runtimes.RUNTIMES)
def test_it_is_tuned_saved_and_served(checkpoint, runtime, untimed):
    model, tokenizer = checkpoint
    texts = [" ".join(words) for words in itertools.product(*WORDS)]

    def batch(rows):
        return dict(tokenizer(rows, padding=True, return_tensors="pt"))

    result = autoq.Tuner(
        model,
        *([batch(texts[start::6]), batch(texts[start + 3 :: 6])] for start in range(3)),
        budget=autoq.Budget(relative=0.1),
        objective="size",
        space=[{"mode": "dynamic", "smooth": None}],
        latency=autoq.Latency(example=batch(texts[:1])),
        runtime=runtime,
        trials=2,
        tracking_uri=None,
        progress=True,
    ).tune()
    assert (result.verdict, result.runtime) == ("observed", runtime)  # 16 rows are too few to certify
    assert result.to_dict()["size_mb"] < 0.3 * result.to_dict()["float_size_mb"]

    result.save("saved")
    served, rows = autoq.load("saved"), ["Yes.", "Nobody who saw it would want to sit through it a second time."]
    with torch.no_grad():
        together = served(**batch(rows)).last_hidden_state[:, 0]
        alone = torch.cat([served(**batch([row])).last_hidden_state[:, 0] for row in rows])
        expected = model(**batch(rows)).last_hidden_state[:, 0]
    assert relative_error(together, expected) < 0.1 and relative_error(alone, expected) < 0.1
