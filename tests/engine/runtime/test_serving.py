"""The exported folder by itself, in processes that have neither torch nor autoq."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from engine.runtime.exports import outputs_of

from autoq.engine.native.instruction_sets import SOURCES

COMPILER = os.environ.get("CC", "cc")
IDS = torch.tensor([[3, 1, 4, 1, 5]])

IN_C = """
#include <autoq.h>
#include <stdio.h>

int main(int count, char **arguments) {
    autoq_model *model;
    autoq_error error;
    if (autoq_open(arguments[1], NULL, &model, &error)) return puts(error.message);
    int64_t ids[] = {3, 1, 4, 1, 5}, mask[] = {1, 1, 1, 1, 1};
    autoq_tensor in[] = {{"mask", AUTOQ_INT64, 2, {1, 5}, mask}, {"ids", AUTOQ_INT64, 2, {1, 5}, ids}}, *out;
    if (autoq_run(model, in, 2, &out, &error)) return puts(error.message);
    for (int i = 0; i < out->shape[1]; i++) printf("%.9g ", ((float *)out->data)[i]);
    autoq_release(out);

    in[0].type = AUTOQ_INT32;
    if (autoq_run(model, in, 2, &out, &error) == AUTOQ_BAD_INPUT && !out) printf("\\n%s", error.message);
    in[0] = in[1];
    if (autoq_run(model, in, 2, &out, &error) == AUTOQ_BAD_INPUT) printf("\\n%s", error.message);
    in[0].shape[0] = in[0].shape[1] = INT64_MAX;
    if (autoq_run(model, in, 2, &out, NULL) == AUTOQ_TOO_LARGE) printf("\\ntoo large");
    autoq_close(model);
    return 0;
}
"""

THREADS = """
import os, sys, time
sys.modules["torch"] = sys.modules["autoq"] = None
sys.path.insert(0, sys.argv[1])
import autoq_runtime, numpy as np

def others():
    return set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}

def soon(holds):
    while not holds():
        time.sleep(0.001)

def is_asleep(thread):
    return open(f"/proc/self/task/{thread}/stat").read().rpartition(")")[2].split()[0] == "S"

def answer():
    return model(np.arange(480).reshape(40, 12) % 20, np.ones((40, 12), int))["y0"].tobytes()

cpus = os.sched_getaffinity(0)
model = autoq_runtime.load(sys.argv[1], threads=2)
assert any("r--p" in line and "model.autoq" in line for line in open("/proc/self/maps")), "the file is not mapped"
os.sched_setaffinity(0, [min(cpus)])
expected = answer()
assert not others(), "one CPU needs no thread"
os.sched_setaffinity(0, cpus)
assert answer() == expected
if others():  # else a quota allows one CPU
    (thread,) = others()
    soon(lambda: is_asleep(thread))
    if not (child := os.fork()):
        os._exit(answer() != expected or len(others()) != 1)
    assert os.waitpid(child, 0)[1] == 0 and answer() == expected
    os.sched_setaffinity(0, sorted(cpus)[-2:])
    model.close()
    soon(lambda: not others())
    model = autoq_runtime.load(sys.argv[1], threads=2)
    assert answer() == expected and os.sched_getaffinity(*others()) == os.sched_getaffinity(0)
"""


def test_a_c_program_gets_the_answer_and_errors_as_values(exported):
    export = exported("encoder")
    Path("main.c").write_text(IN_C)
    library = export.folder / "lib"
    flags = ["-std=c99", "-pedantic-errors", f"-I{export.folder}/include", f"-L{library}", f"-Wl,-rpath,{library}"]
    subprocess.run([COMPILER, "main.c", *flags, "-lautoq", "-o", "main"], check=True)
    done = subprocess.run(["./main", export.folder / "model.autoq"], capture_output=True, text=True, check=True)
    answer, *errors = done.stdout.splitlines()
    (expected,) = outputs_of(export.model, {"ids": IDS, "mask": torch.ones_like(IDS)})
    np.testing.assert_array_equal(np.array(answer.split(), np.float32), expected[0])
    assert errors == ['the input "mask" must be int64, not int32', 'the input "ids" is given twice', "too large"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_threads_keep_to_the_affinity_sleep_survive_a_fork_and_end_with_the_model(exported):
    command = [sys.executable, "-W", "ignore", "-c", THREADS, exported("encoder").folder]
    subprocess.run(command, check=True, timeout=120, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})


def test_the_runtime_takes_under_ten_megabytes(exported):
    files = [path for path in exported("encoder").folder.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 10**7


@pytest.fixture(scope="module")
def quota_reader(tmp_path_factory):
    program = tmp_path_factory.mktemp("quota") / "quota"
    source = '#include "quota.h"\nint main(void) { printf("%d", cpu_quota(".") % NO_QUOTA); }'
    subprocess.run([COMPILER, "-xc", "-", f"-I{SOURCES}/runtime", "-o", program], input=source, text=True, check=True)
    return program


V1 = "4:cpuset:/other\n3:cpu,cpuacct:/docker/abc\n0::/"
PERIOD = {"cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 0),
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "5 0"}, 0),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "400000 50000", "x/cpu.max": "1 1"}, 3),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "400000", **PERIOD}, 4),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1", **PERIOD}, 0),
        ("", {}, 0),
    ],
)
def test_a_containers_quota_is_the_least_of_its_groups_in_whole_cpus(quota_reader, groups, files, cpus):
    """Zero stands for no quota."""
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert int(subprocess.run([quota_reader], capture_output=True, check=True).stdout) == cpus
