"""Running jobs side by side on helper threads."""

import threading

import pytest

from vecpg.kernels.threads import run_together


def test_jobs_run_at_the_same_time():
    barrier, arrivals = threading.Barrier(3, timeout=60), []
    run_together([lambda: arrivals.append(barrier.wait())] * 3)
    assert sorted(arrivals) == [0, 1, 2]


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_is_raised_once_all_jobs_have_ended(failing):
    has_failed, finished = threading.Event(), []

    def fail():
        has_failed.set()
        raise KeyError("from a job")

    def finish_later():
        finished.append(has_failed.wait(60))

    jobs = [finish_later, finish_later]
    jobs.insert(failing, fail)
    with pytest.raises(KeyError, match="from a job"):
        run_together(jobs)
    assert finished == [True, True]
