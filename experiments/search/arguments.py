"""The command line of the search's benchmarks."""

import argparse

from experiments import setups


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = setups.arguments(description)
    parser.add_argument("--set", dest="overrides", action="append", default=[], help="a config's key.path=value")
    return parser
