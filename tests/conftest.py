import os
from contextlib import suppress

import pytest
import torch

# The tests' tensors are tiny, and on a busy machine a second thread costs far more than it gains.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
if hasattr(os, "SCHED_BATCH"):  # with more ranks than cores, they get on faster if waking one does not displace another
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep prepared data out of the user's own cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
