"""A file may come from anywhere. What is wrong with it is an error, even under right checksums."""

import ctypes
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from engine.runtime.exports import CASES
from engine.runtime.fuzzing import fuzz

from autoq.engine.ir.views import Weight
from autoq.engine.native.autoq_runtime import Error, FileError
from autoq.engine.native.instruction_sets import sets_of
from autoq.engine.native.library import installed_path
from autoq.engine.program.folder import FILE, NotExportable, opened, write_folder
from autoq.engine.program.native_call import Relocation
from autoq.engine.program.program import Step
from autoq.quant.kernels import engine


def checksum(data, so_far=0):
    function = ctypes.CDLL(str(installed_path("runtime"))).autoq_checksum
    return function(ctypes.c_uint32(so_far), data, ctypes.c_size_t(len(data))) & 0xFFFFFFFF


def open_bytes(data):
    Path(FILE).unlink(missing_ok=True)
    Path(FILE).write_bytes(data)
    return opened(Path())


@pytest.fixture
def stored(exported):
    return (exported("encoder").folder / FILE).read_bytes()


def test_the_checksum_is_crc32c(exported):
    assert checksum(b"123456789") == checksum(b"6789", checksum(b"12345")) == 0xE3069283


def test_a_file_that_is_cut_or_lengthened_is_refused(stored):
    for data in *(stored[:length] for length in (8, 55, 56, 5000, len(stored) - 1)), stored + b"\0":
        with pytest.raises(FileError, match=r"damaged: it (ends within its header|has \d+ bytes)"):
            open_bytes(data)


@pytest.mark.parametrize("data", [b"", b"version https://git-lfs.github.com/spec/v1\n" * 3])
def test_another_kind_of_file_is_refused(exported, data):
    with pytest.raises(FileError, match="not a model that autoq has exported"):
        open_bytes(data)


def test_what_cannot_be_read_is_named(exported):
    with pytest.raises(FileError, match=r"cannot read .*model\.autoq: No such file"):
        opened(Path())
    os.mkfifo(FILE)
    with pytest.raises(FileError, match="it is not a file"):
        opened(Path())


def test_an_instruction_set_that_is_not_there_is_named(exported):
    with pytest.raises(Error, match='no instruction set "sse"'):
        opened(exported("encoder").folder, instruction_set="sse")


def test_a_flipped_bit_in_a_weight_is_refused(exported, stored):
    table = exported("encoder").branches[0].weights["words:weight"].tobytes()
    data = bytearray(stored)
    data[stored.index(table) + 100] ^= 1
    with pytest.raises(FileError, match="do not match their checksum"):
        open_bytes(data)


@pytest.mark.parametrize(("word", "message"), [(1, "has format 3"), (2, "for another build of the engine")])
def test_a_file_for_another_runtime_says_so(stored, word, message):
    words = np.frombuffer(stored, np.int64).copy()
    words[word] += 1
    words[6] = checksum(stored[words[4] :], checksum(words[:6].tobytes()))
    with pytest.raises(FileError, match=message):
        open_bytes(words.tobytes())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_large_table_is_checked_and_then_not_held(exported):
    export = exported("encoder")
    (branch,) = export.branches
    table = np.concatenate([branch.weights["words:weight"], np.ones(20 << 20, np.uint8)])
    larger = branch._replace(weights=branch.weights | {"words:weight": table})
    write_folder(Path(), [larger], *export.names, engine.engine().name)
    model = opened(Path())
    mapping = Path("/proc/self/smaps").read_text().partition(str(Path(FILE).resolve()))[2]
    assert int(re.search(r"Rss: +(\d+) kB", mapping)[1]) < 10_000
    np.testing.assert_equal(model([[1, 19]], [[1, 1]]), opened(export.folder)([[1, 19]], [[1, 1]]))


def word_of(call, struct, fields):
    """In the first job of that struct, the word of the one field that is given as 1."""
    start = next(start for name, start in call.job_starts if name == struct)
    return start + engine.engine().declarations.words(struct, fields).index(1)


def with_word(call, word, size, buffer=None):
    relocations = {each.word: each for each in call.relocations} | {word: Relocation(word, size, buffer)}
    return replace(call, relocations=tuple(relocations[place] for place in sorted(relocations)))


def too_wide(call):
    return with_word(call, word_of(call, "Lookup", {"width": 1}), 41)


def overflowing(call):
    return with_word(call, word_of(call, "Lookup", {"outer_stride": 1}), 2**62)


def with_a_made_up_address(call):
    return with_word(call, word_of(call, "Lookup", {"type": "bfloat16"}) - 1, 4096)


def without_waits(call):
    words = call.words.copy()
    words[[start - 1 for _, start in call.job_starts]] = 0
    return replace(call, words=words)


def largest_weight(call):
    weights = [each.buffer for each in call.relocations if isinstance(each.buffer, Weight)]
    return max(weights, key=lambda weight: weight.size)


def with_rows_from_a_weight(call):
    (rows, *_) = (op.chosen.buffer for op in call.ops if op.chosen)
    (_, reader, *_) = (each.word for each in call.relocations if each.buffer is rows)
    return with_word(call, reader, 0, largest_weight(call))


def writing_to_a_weight(call):
    (out,) = next(op for op in call.ops if type(op).__name__ == "Lookup").writes
    return with_word(call, next(each.word for each in call.relocations if each.buffer is out), 0, largest_weight(call))


def of_no_known_kind(call):
    words = call.words.copy()
    words[0] = 200
    return replace(call, words=words)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (too_wide, r"\(Lookup\): .* reaches outside its buffer"),
        (overflowing, r"\(Lookup\): word \d+ is not from 0 up to 2\^31"),
        (with_a_made_up_address, "indices points to no buffer"),
        (without_waits, "is used while it is written|overwrites a list"),
        (with_rows_from_a_weight, "is not a list that an earlier job made"),
        (writing_to_a_weight, "writes to an input or a weight"),
        (of_no_known_kind, "a job is of no known kind"),
    ],
)
def test_a_job_that_could_leave_its_buffers_is_refused(exported, change, message):
    export = exported("encoder")
    (branch,) = export.branches
    program = replace(branch.program, steps=(Step(change(*branch.program.native_calls)),))
    with pytest.raises(NotExportable, match=message):
        write_folder(Path(), [branch._replace(program=program)], *export.names, engine.engine().name)


def test_the_fuzzers_models_have_every_kind_of_job(exported):
    calls = [call for name in CASES for branch in exported(name).branches for call in branch.program.native_calls]
    kinds = {struct for call in calls for struct, _ in call.job_starts}
    assert kinds == set(engine.engine().library.text("job_names").split())


def test_thousands_of_damaged_files_crash_nothing(exported):
    """`make fuzz-files` does this under the sanitizers."""
    folders = [exported(name).folder for name in CASES]
    sets = [name for name in sets_of() if isinstance(engine.load(name), engine.Engine)]
    counts = fuzz(folders[0] / "lib", folders, sets, 3000)
    assert counts["refused"] > 1500 and counts["ran"] > 300 and counts["harmless"] > 0, counts
