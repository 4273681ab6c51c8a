import os
import sys

import pytest

from claret.runtime.opencl import devices
from tests.support.processes import python

SCRIPT = """
import os, pyopencl
from claret.runtime.opencl import affinity, devices
others = affinity.native_threads()
devices.devices()
sets = [os.sched_getaffinity(thread) for thread in affinity.native_threads() - others]
print(sorted({min(cores) for cores in sets if len(cores) == 1}), len(os.sched_getaffinity(0)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's threads")
@pytest.mark.parametrize("setting", ["", "POCL_AFFINITY=0", "POCL_MAX_PTHREAD_COUNT=1"])
def test_pocls_threads_get_a_core_each_unless_they_are_fewer_or_the_user_decides(setting):
    cores = sorted(os.sched_getaffinity(0))
    real = [device for device in devices.devices() if not device.is_simulator]
    if len(cores) < 2 or not all(x.pocl_version and x.compute_units == len(cores) for x in real):
        pytest.skip("it takes PoCL alone, on several cores")
    result = python("-c", SCRIPT, **dict([setting.split("=")] if setting else []))
    assert result.stdout.strip() == f"{[] if setting else cores} {len(cores)}", result.stderr
