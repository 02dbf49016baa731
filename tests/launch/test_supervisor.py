"""The process supervisor, with real children."""

import os
import signal
import sys
import time

import psutil
import pytest

from alignlib.core.errors import Interrupted
from alignlib.launch.supervisor import supervising

# It asks its parent to stop twice, and exits with the number of SIGTERMs that it then got.
COUNTS_REQUESTS = """
import os, signal, sys, time
got = []
signal.signal(signal.SIGTERM, lambda *_: got.append(1))
os.kill(os.getppid(), signal.SIGUSR1)
while not got:
    time.sleep(0.01)
os.kill(os.getppid(), signal.SIGTERM)
time.sleep(0.3)
sys.exit(len(got))
"""


def assert_gone(process):
    for _ in range(1000):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.01)
    process.kill()
    pytest.fail("the process is still running")


def test_a_stop_request_is_passed_on_once_and_the_child_may_finish():
    announced = []
    with supervising(lambda: announced.append(True)) as supervisor:
        child = supervisor.start([sys.executable, "-c", COUNTS_REQUESTS])
        assert supervisor.wait() == [child]
    assert (child.status, supervisor.stop_signal, announced) == (1, signal.SIGUSR1, [True])


def test_a_second_ctrl_c_kills_the_children_and_puts_the_handlers_back():
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(Interrupted), supervising() as supervisor:
        process = psutil.Process(supervisor.start(["sleep", "60"]).pid)
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
    assert not process.is_running()
    assert signal.getsignal(signal.SIGINT) == before


def test_the_processes_that_a_child_leaves_behind_are_killed():
    with supervising() as supervisor:
        script = "sleep 60 & echo $!; wait"
        read_end, write_end = os.pipe()
        with open(read_end) as output:
            child = supervisor.start(["sh", "-c", script], stdout=write_end)
            os.close(write_end)
            left_behind = psutil.Process(int(output.readline()))
        child.terminate()
        supervisor.wait()
        assert child.status == -signal.SIGTERM
        assert_gone(left_behind)


def test_a_fork_returns_a_result_that_is_larger_than_a_pipe_or_else_its_status():
    with supervising() as supervisor:
        large, failed = supervisor.fork(lambda: bytes(2**20)), supervisor.fork(lambda: os._exit(3))
        while supervisor.running:
            supervisor.wait()
    assert (large.status, large.result) == (0, bytes(2**20))
    assert (failed.status, failed.result) == (3, None)
