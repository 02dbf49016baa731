"""The job that only makes experience, with the weights of the newest checkpoint. It leaves the run as it is."""

from alignlib.reporting.terminal import Terminal
from alignlib.store.checkpoint import Checkpoint
from alignlib.store.folder import RunFolder
from alignlib.training import component_state
from alignlib.training.context import TrainerRun
from alignlib.training.costs import profiled
from alignlib.training.experience_store import ExperienceFolder, ExperienceStore
from alignlib.training.held_out import evaluate_after
from alignlib.training.models import Models
from alignlib.training.resuming import Start
from alignlib.training.rollouts import RecordedRollouts, StoredRollouts


def roll_out(models: Models, start: Start, folder: RunFolder, terminal: Terminal) -> None:
    """Saves the experience of the next `buffer.steps` steps, where it does not exist yet."""
    plan, checkpoint = models.plan, start.checkpoint
    files = ExperienceFolder(plan, folder.path)
    store = ExperienceStore(files, checkpoint, start.fingerprints)
    done = store.first_step
    steps = range(done + 1, min(done + files.buffer.steps, plan.total_steps) + 1)
    if checkpoint:
        component_state.restore(plan, checkpoint.state["components"])
    if not all(map(files.has, steps)):
        _load_at(models, checkpoint)
    run, stored = TrainerRun(models), StoredRollouts(store)
    recorded = RecordedRollouts(store, frozen=models.generators.get("policy"))
    for step in steps:
        exists = files.has(step)
        if not exists and step == done + 1 and (done == 0 or plan.is_due(plan.config.eval.every, done)):
            recorded.evaluation = evaluate_after(run, done)
        run.begin("train", step)
        with profiled(plan, folder, step):
            # A step that exists is read, since the next one needs the trainer's state after it.
            (stored if exists else recorded).experience(run, plan.data.batch(step, plan.step_size))
        reward = run.metrics.values().get("reward")
        figure = "" if reward is None else f", with reward {reward:.3f},"
        terminal.say(f"Step {step}{figure} {'was already' if exists else 'is'} in {files.file(step).path}")


def _load_at(models: Models, checkpoint: Checkpoint | None) -> None:
    models.load()
    if checkpoint:
        ranks = models.plan.ranks
        models.generators["policy"].load_weights(checkpoint.weights("policy", ranks=ranks), checkpoint.state["step"])
        if "critic" in models.roles:
            models.roles["critic"].engine.load_weights(checkpoint.weights("critic", ranks=ranks))
    models.prepare_generator()
