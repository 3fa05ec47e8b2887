"""The example configs, pointed at a folder that holds the public data."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autoq.config import Config
from autoq.config_file import read_config
from autoq.measure.reference import Reference
from autoq.search.bench import Bench
from autoq.search.listener import Listeners
from autoq.tasks.job import tuner_for
from autoq.tuner import Tuner

HERE = Path(__file__).parent
DATA = {"sst2": "sst2", "minilm": "sst2", "distilgpt2": "wikitext2", "resnet50": "photos", "vit": "photos"}


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds sst2, photos and wikitext2")
    parser.add_argument("--cache", type=Path, default=Path("out/benchmarks"), help="finished steps are kept here")
    return parser


def settings(name: str, data: Path, *overrides: str) -> list[str]:
    return [f"data.root={data / DATA[name]}", "tracking.uri=null", *overrides]


def config(name: str, data: Path, *overrides: str) -> Config:
    return read_config(HERE / name / "config.yaml", settings(name, data, *overrides))


@contextmanager
def bench_for(given: Config) -> Iterator[Bench]:
    """The config's model, data and scoring, on its threads."""
    tuner = tuner_for(given)
    with tuner._session() as listeners:
        yield tuner._bench(listeners)


class Keeping(Tuner):
    """Keeps its bench, so that a benchmark can score other models against the same float results."""

    holdout: Reference | None = None  # the float model's results on the same rows, if they are known

    def _bench(self, listeners: Listeners) -> Bench:
        self.bench = super()._bench(listeners)
        if self.holdout:
            self.bench.holdout = self.holdout
        return self.bench
