"""How many threads the CPU kernels take: by the user's settings, and by the container's quota."""

import os
import subprocess
import sys

import pytest
from support import ROOT

from paddle_ext._runtime.loading import native

CORES = len(os.sched_getaffinity(0))
SETS = "os.environ['OMP_NUM_THREADS'] = "
LOADS_LIBGOMP = "ctypes.CDLL('libgomp.so.1')"
CHILD_OF_PADDLE = {"CUSTOM_DEVICE_ROOT": ""}

needs_two_cores = pytest.mark.skipif(CORES < 2, reason="one core gives one thread in any case")


def last_number(script, settings):
    """Runs the script in a process that has nothing of this one's Paddle in its environment."""
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "PADDLE_EXT_NUM_THREADS", "CUSTOM_DEVICE_ROOT")
    env = {name: value for name, value in os.environ.items() if name not in names} | settings
    command = [sys.executable, "-c", f"import ctypes, os\n{script}"]
    return int(subprocess.check_output(command, cwd=ROOT, env=env).split()[-1])


def within_quota(count):
    return min(count, native().cpu_quota("") or count)


@needs_two_cores
@pytest.mark.parametrize(
    ("settings", "script", "expected"),
    [
        ({}, "import paddle", CORES),
        (CHILD_OF_PADDLE, f"import paddle; {LOADS_LIBGOMP}.omp_set_num_threads(1)", CORES),
        ({}, "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", 1),
        (CHILD_OF_PADDLE | {"OMP_NUM_THREADS": "1"}, "import paddle", 1),
        ({"OMP_NUM_THREADS": "3"}, "", 3),
        ({"OMP_NUM_THREADS": "3,1"}, "import paddle", 3),
        ({"OMP_NUM_THREADS": "3"}, f"{SETS}'1'; import paddle", 1),
        ({}, f"import paddle_ext; {SETS}'1'", 1),
        ({}, f"{LOADS_LIBGOMP}; {SETS}'1'; import paddle", 1),
        (CHILD_OF_PADDLE, f"{SETS}'1'; import paddle", 1),
        ({"PADDLE_EXT_NUM_THREADS": "none", "OMP_NUM_THREADS": "0"}, "", CORES),
    ],
)
def test_the_users_omp_num_threads_counts_and_paddles_does_not(settings, script, expected):
    if script.startswith(LOADS_LIBGOMP) and "CUSTOM_DEVICE_ROOT" not in os.environ:
        pytest.skip("a Paddle outside site-packages leaves no sign of who set the variable")
    script += "\nimport paddle_ext; print(paddle_ext.build_info()['threads'])"
    assert last_number(script, settings) == within_quota(expected)


THREADS_STARTED = """
import numpy as np, paddle, paddle_ext
paddle.set_device("cpu")
paddle.base.core.set_num_threads(4)  # As a predictor's set_cpu_math_library_num_threads does.
x = paddle.to_tensor(np.ones((512, 512), "float32"))
paddle_ext.load()
before = set(os.listdir("/proc/self/task"))
paddle_ext.ops.linear_v2(x, x)
print(len(set(os.listdir("/proc/self/task")) - before))
"""


@needs_two_cores
@pytest.mark.parametrize("count", [1, 3])
def test_our_own_setting_comes_first_and_blas_obeys_it(count):
    settings = {"PADDLE_EXT_NUM_THREADS": str(count), "OMP_NUM_THREADS": "2"}
    assert last_number(THREADS_STARTED, settings) == count - 1


def v2_mount(top="/"):
    return f"30 24 0:26 {top} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


def v1_mount(controllers, top="/"):
    return f"37 36 0:33 {top} /sys/fs/cgroup/{controllers} rw - cgroup cgroup rw,{controllers}\n"


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("mounts", "cgroups", "files", "expected"),
    [
        (v2_mount(), "0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        (v2_mount(), "0::/\n", {"cpu.max": "5000 100000\n"}, 1),
        (v2_mount(), "0::/\n", {"cpu.max": "max 100000\n"}, None),
        (v2_mount(), "0::/\n", {"cpu.max": "100000 0\n"}, None),
        (
            v2_mount(),
            "0::/pod/a:b/c\n",
            {
                "pod/cpu.max": "800000 100000\n",
                "pod/a:b/cpu.max": "200000 50000\n",
                "pod/a:b/c/cpu.max": "max 100000\n",
                "pod/other/cpu.max": "100000 100000\n",
            },
            4,
        ),
        (v2_mount("/pod"), "0::/pod/job\n", {"job/cpu.max": "200000 100000\n"}, 2),
        (
            v1_mount("cpuset") + v1_mount("cpu,cpuacct") + v2_mount(),
            "3:cpuset:/other\n2:cpu,cpuacct:/job\n0::/\n",
            v1_quota("cpu,cpuacct/job", 150000) | v1_quota("cpu,cpuacct/other", 1000),
            2,
        ),
        (v1_mount("cpu", "/docker/1f"), "1:cpu:/docker/1f\n", v1_quota("cpu", 600000), 6),
        (v1_mount("cpu"), "1:cpu:/\n", v1_quota("cpu", -1), None),
        ("", "", {}, None),
    ],
)
def test_the_least_quota_along_the_cgroups_path(mounts, cgroups, files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (
        files | {"proc/self/mountinfo": mounts, "proc/self/cgroup": cgroups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert native().cpu_quota(str(tmp_path)) == expected
