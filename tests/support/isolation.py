"""Training in the test's own process where a command would start a worker."""

from alignlib.launch.run import Run


def train_in_this_process(monkeypatch):
    """Makes every run ignore `isolated=True`, since each worker would spend seconds on its imports."""
    do = Run.do
    monkeypatch.setattr(Run, "do", lambda run, job, isolated: do(run, job, isolated=False))
