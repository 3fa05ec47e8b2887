"""Prints the tokens that an exported folder generates for the calls in a JSON file, with NumPy as the only package."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    folder, file = sys.argv[1:]
    sys.path[:0] = folder, str(Path(__file__).parent)
    from answer import OnlyNumpy

    sys.meta_path.insert(0, OnlyNumpy())
    import autoq_runtime

    model = autoq_runtime.load(folder)
    print(json.dumps([model.generate(**call).tolist() for call in json.loads(Path(file).read_text())]))
