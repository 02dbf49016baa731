"""A buffer of the user's own, in a real run."""

import json
import shutil

import pytest
from support import tiny

PLUGIN = '''
import json
from dataclasses import dataclass

from alignlib import register


@register("buffer", "best-first")
@dataclass
class BestFirst:
    """One update for each of the `keep` best rows. It notes their scores in a file."""

    notes: str
    keep: int = 1

    def __post_init__(self):
        self.rows_seen = 0

    def add(self, rollout):
        self.rollout = rollout
        self.rows_seen += len(rollout)

    def batches(self):
        for index in self.rollout["scores"].argsort(descending=True)[: self.keep].tolist():
            batch = self.rollout.select([index])
            with open(self.notes, "a") as file:
                print(json.dumps([self.rows_seen, batch["scores"].item()]), file=file)
            yield batch

    def updates(self, rows):
        return self.keep

    def state_dict(self):
        return {"rows_seen": self.rows_seen}

    def load_state_dict(self, state):
        self.rows_seen = state["rows_seen"]
'''


def test_a_buffer_plugin_chooses_the_updates_sets_the_schedule_and_resumes(ppo, tmp_path):
    plugin, notes = tmp_path / "best_first.py", tmp_path / "notes.jsonl"
    plugin.write_text(PLUGIN)
    buffer = [f"plugins=[{plugin}]", "buffer=best-first", "buffer.keep=2", f"buffer.notes={notes}"]
    arguments = [*ppo, *buffer, "optimizer.schedule=linear", "optimizer.warmup_steps=0", "checkpoint.every=2"]
    folder = tiny.train(*arguments)
    steps, noted = tiny.steps(folder), tiny.read_lines(notes)
    # The seven prompts come in steps of five and two, and each step makes two of the run's six updates.
    assert [seen for seen, _ in noted] == [5, 5, 7, 7, 12, 12]
    assert [line["lr"] for line in steps] == pytest.approx([1e-3, 1e-3 * 4 / 6, 1e-3 * 2 / 6])
    assert (noted[2][1] + noted[3][1]) / 2 == pytest.approx(steps[1]["reward"])

    # As if the run had been killed after its second step.
    shutil.rmtree(folder / "checkpoints/step-3")
    facts = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(facts | {"status": "running"}))
    tiny.train(*arguments)
    assert tiny.read_lines(notes)[6:] == noted[4:]
