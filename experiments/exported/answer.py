"""Runs an exported folder on input files, where NumPy is the only package that can be imported."""

import sys


class OnlyNumpy:
    def find_spec(self, name: str, *_: object) -> None:
        if name.partition(".")[0] not in {*sys.stdlib_module_names, "numpy", "autoq_runtime"}:
            raise ImportError(f"{name} is not installed")


if __name__ == "__main__":
    folder, *files = sys.argv[1:]
    sys.meta_path.insert(0, OnlyNumpy())
    sys.path.insert(0, folder)
    import autoq_runtime
    import numpy as np

    model, arrays = autoq_runtime.load(folder), []
    for file, (_, dtype, _) in zip(files, model.inputs, strict=True):
        (rank,) = np.fromfile(file, np.int64, 1)
        shape = np.fromfile(file, np.int64, rank, offset=8)
        arrays.append(np.fromfile(file, dtype, offset=8 * (1 + rank)).reshape(shape))
    for output in model(*arrays).values():
        sys.stdout.buffer.write(output.tobytes())
