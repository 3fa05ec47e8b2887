"""Prints each lower bound in pyproject.toml as a pin, for `make test-oldest` to install."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
requirements = [
    *project["dependencies"],
    *(line for extra in project["optional-dependencies"].values() for line in extra),
]
bounds = [re.match(r"([\w-]+)(?:\[.*])?>=([\d.]+)", requirement) for requirement in requirements]
print("\n".join(sorted({f"{bound[1]}=={bound[2]}" for bound in bounds if bound})))
