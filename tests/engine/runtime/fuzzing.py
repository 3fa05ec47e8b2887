"""Fuzzes the loader under AddressSanitizer and UBSan: `python -m engine.runtime.fuzzing`, from the folder tests."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from engine.runtime.exports import CASES, export
from engine.runtime.generators import GENERATORS, export_generator

from autoq.engine.native.instruction_sets import SOURCES, build_flag, buildable, sets_of
from autoq.quant.kernels.engine import engine

HERE = Path(__file__).parent
COMPILER = os.environ.get("CC", "cc")
SANITIZING = ["-Og", "-g1", "-fsanitize=address,undefined", "-fno-omit-frame-pointer"]
# A file can give any zero point, so sums of codes can wrap. None of them decides an address.
WRAPPING = ["tiles/", "/codes.h", "/epilogue.h", "/vector.h"]


def fuzz(libraries, folders, sets, count, first=0, flags=()):
    """Returns how many files were refused, ran, or were damaged only where nothing reads; and the generations."""
    with tempfile.TemporaryDirectory() as scratch:
        fuzzer, suppressions = Path(scratch, "fuzzer"), Path(scratch, "suppressions")
        linking = [f"-L{libraries}", "-lautoq", f"-Wl,-rpath,{libraries}"]
        source = [HERE / "fuzzer.c", f"-I{SOURCES / 'runtime'}"]
        subprocess.run([COMPILER, *source, *flags, *linking, "-o", fuzzer], check=True)
        suppressions.write_text("".join(f"signed-integer-overflow:{name}\n" for name in WRAPPING))
        options = {
            "ASAN_OPTIONS": "abort_on_error=1:malloc_context_size=2:quarantine_size_mb=16",
            "UBSAN_OPTIONS": f"halt_on_error=1:abort_on_error=1:print_stacktrace=1:suppressions={suppressions}",
        }
        command = [fuzzer, str(first), str(count), ",".join(sets), *(folder / "model.autoq" for folder in folders)]
        return json.loads(subprocess.run(command, env=os.environ | options, stdout=subprocess.PIPE, check=True).stdout)


def sanitized_libraries(sets):
    """An engine is compiled once for its sources."""
    folder = HERE.parents[2] / "build/fuzz" / build_flag().partition("=")[2]
    folder.mkdir(parents=True, exist_ok=True)
    builds = buildable()
    for name in "runtime", *sets:
        path = folder / ("libautoq.so" if name == "runtime" else f"libautoq_{name}.so")
        if name == "runtime" or not path.exists():
            source, flags = builds[name]
            command = [COMPILER, *flags, *SANITIZING, "-shared", "-fPIC", SOURCES / source, "-lm", "-ldl"]
            subprocess.run([*command, "-o", path.with_suffix(".new")], check=True)
            path.with_suffix(".new").replace(path)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument(
        "--sets", nargs="+", help="by default this CPU's and the platform's slowest, which repacking needs"
    )
    arguments = parser.parse_args()
    sets = arguments.sets or list(dict.fromkeys([engine().name, sets_of()[-1]]))
    libraries = sanitized_libraries(sets)
    with tempfile.TemporaryDirectory() as root:
        folders = [export(Path(root), name).folder for name in CASES]
        # A file that generates has many programs, so it is drawn more often.
        folders += 3 * [export_generator(Path(root), name).folder for name in GENERATORS]
        try:
            print(fuzz(libraries, folders, sets, arguments.count, arguments.start, SANITIZING))
        except subprocess.CalledProcessError:
            sys.exit("the fuzzer has failed; --start CASE --count 1 repeats a case")


if __name__ == "__main__":
    main()
