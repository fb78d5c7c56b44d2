import signal
import threading

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# After an export, autograd's first pass would start threads, and later tests' runs could not fork.
torch.ones(1, requires_grad=True).sum().backward()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_earlier_threads(monkeypatch):
    """A thread that another test left behind would keep this one's envs from forking."""
    earlier, every_thread = (
        set(threading.enumerate()) - {threading.main_thread()},
        threading.enumerate,
    )
    monkeypatch.setattr(
        threading, "enumerate", lambda: [t for t in every_thread() if t not in earlier]
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
