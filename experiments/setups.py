"""The example configs, pointed at a folder that holds the public data."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autoq.config import Config
from autoq.config_file import read_config
from autoq.search.setup import Setup, measuring
from autoq.tasks.job import problem_for

HERE = Path(__file__).parent
DATA = {"sst2": "sst2", "minilm": "sst2", "distilgpt2": "wikitext2", "resnet50": "photos", "vit": "photos"}
DATA |= {"smollm2": "wikitext2", "modernbert": "sst2"}
DATA |= dict.fromkeys(["mobilenetv3_small", "mobilenetv3_large", "efficientnet_b0"], "photos")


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
def setup_for(given: Config) -> Iterator[Setup]:
    """The config's model, data and goals, on its threads."""
    problem = problem_for(given)
    with measuring(problem):
        yield Setup(problem)
