"""Jobs that share a node's devices, in real processes."""

import os
import signal
import time

import pytest

from alignlib.core.errors import Interrupted
from alignlib.sweeps.side_by_side import Devices, Work, side_by_side


def test_no_two_jobs_have_a_gpu_at_once(tmp_path):
    def job():
        own = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        for gpu in own:
            (tmp_path / gpu).touch(exist_ok=False)
        while len(own) == 1 and len(list(tmp_path.iterdir())) < 3 and not (tmp_path / "met").exists():
            time.sleep(0.01)  # it ends only if the first job runs beside it
        while len(own) == 2 and not (tmp_path / "met").exists() and not (tmp_path / "7").exists():
            time.sleep(0.01)
        time.sleep(0.1)
        (tmp_path / "met").touch()
        for gpu in own:
            (tmp_path / gpu).unlink()
        return sorted(own)

    devices, died = Devices(["2", "5", "7"], None), []
    assert not devices.allow_two([Work(2, job), Work(2, job)])
    jobs = [Work(2, job), Work(1, job), Work(3, job), Work(1, lambda: os._exit(1))]
    assert side_by_side(jobs, devices, died.append) == [["2", "5"], ["7"], ["2", "5", "7"], None]
    assert died == [3]


def test_a_stop_request_reaches_the_running_job_and_no_other_starts(tmp_path):
    def first():
        try:
            os.kill(os.getppid(), signal.SIGUSR1)
            time.sleep(60)
        except Interrupted:
            (tmp_path / "saved").touch()
            raise

    jobs, died = [Work(1, first), Work(1, (tmp_path / "second").touch)], []
    with pytest.raises(Interrupted) as stopped:
        side_by_side(jobs, Devices(["0"], None), died.append)
    assert (stopped.value.status, died) == (128 + signal.SIGUSR1, [])
    assert [file.name for file in tmp_path.iterdir()] == ["saved"]
