"""What the release ran to write the stored data, and how a later version goes on from that data.

Both versions run this file, so it uses only the public API. As a script, it goes on with the named scenarios.
"""

import gc
import subprocess
import sys
from dataclasses import dataclass

from release.fixed_folder import ROOT

STUDENT, TEACHER, DATA, CODE = (ROOT / name for name in ("models/student", "models/teacher", "data", "user_code"))
CACHE, RUNS, EXPECTED = ROOT / "cache", ROOT / "runs", ROOT / "expected"
STUDENT_WIDTH, TEACHER_WIDTH = 16, 24  # the teacher also serves as a reference model

COMMON = f"model.path={STUDENT} data.cache_dir={CACHE} train.batch_size=4 optimizer.lr=1e-3"
ADAM = f"{COMMON} optimizer.eps=1e-6"
PROMPTS, PAIRS, CHATS, TEXTS = (f"data.path={DATA / name}.jsonl" for name in ("prompts", "pairs", "chats", "texts"))
HELD_OUT = f"data.eval_path={DATA}/held-out.jsonl"
SHORT = "sampling.max_new_tokens=8"
VOWELS = f"reward=function reward.target={CODE}/reward_function.py:vowels"
PPO_STATE = "algorithm.kl.controller=adaptive algorithm.kl.horizon=10 algorithm.score.scaling=mean-std"
PPO = f"algorithm=ppo {ADAM} {PROMPTS} {SHORT} {VOWELS} {PPO_STATE}"
PLUGINS = f"plugins=[{CODE}/components.py]"


@dataclass(frozen=True)
class Scenario:
    """Two commands, written as the words after `alignlib`. `{out}` stands for the scenario's own run folder."""

    first: str | None  # run by the release, and what it wrote is in the archive
    then: str  # run by the release and by the tests, which compare the results
    keeps_run: bool = True  # if not, only what the first command left in the cache is kept


def resumed(command):
    """Two steps, and then two more from their checkpoint."""
    return Scenario(
        f"{command} train.max_steps=2 output_dir={{out}}", f"{command} train.max_steps=4 output_dir={{out}}"
    )


def cached(command, first=""):
    """A command that fills the cache, and then a new run that needs what is there."""
    command += " train.max_steps=2 checkpoint.at_end=false output_dir={out}"
    return Scenario(f"{first} {command}", command, keeps_run=False)


def new(command):
    """A run that needs nothing stored."""
    return Scenario(None, f"{command} train.max_steps=2 checkpoint.at_end=false output_dir={{out}}")


REPLAY = "algorithm.threshold=1 algorithm.validate_every=1 algorithm.replay_ratio=decreasing buffer.capacity=6"
ROLLOUTS = f"{PPO} train.max_steps=2 checkpoint.at_end=false buffer=disk output_dir={{out}}"
SOURCES = f"data.sources=[{{path:{DATA}/pairs.jsonl,weight:2}},{{path:{DATA}/chats.jsonl,weight:1}}]"
SWEEP = f"-m algorithm=dpo {ADAM} {PAIRS} train.max_steps=2 checkpoint.at_end=false"
EVAL = f"eval {RUNS}/chats eval.metrics=[perplexity,rouge-l,length] eval.seeds=[1,2] {SHORT} output_dir={{out}}"

STORED = {
    # The second command reads the run's config.yaml, as `alignlib resume` does.
    "ppo-lora": Scenario(
        f"{PPO} model.lora.rank=2 {HELD_OUT} eval.every=1 checkpoint.best=eval/reward checkpoint.keep=1 "
        "train.max_steps=2 output_dir={out}",
        "{out}/config.yaml train.max_steps=4",
    ),
    "replay": resumed(f"algorithm=distillm {ADAM} {PAIRS} {HELD_OUT} {SHORT} teacher.path={TEACHER} {REPLAY}"),
    "chats": resumed(f"algorithm=sft {ADAM} {CHATS} data.template=chatml data.eval_fraction=0.3"),
    "rollouts": Scenario(f"{ROLLOUTS} buffer.job=rollout buffer.steps=2", f"{ROLLOUTS} buffer.job=train"),
    "reference-file": cached(
        f"algorithm=dpo {ADAM} {PAIRS} reference.path={TEACHER} algorithm.reference_file={CACHE}/dpo.safetensors",
        first="precompute",
    ),
    "cached-reference": cached(
        f"algorithm=kto {ADAM} {PAIRS} reference.path={TEACHER} algorithm.precompute=true", first="precompute"
    ),
    "teacher-responses": cached(f"algorithm=seqkd {ADAM} {PROMPTS} {SHORT} teacher.path={TEACHER}"),
    "text-tokens": cached(f"algorithm=lm {ADAM} {TEXTS} data.max_length=9"),
    "pair-tokens": cached(f"algorithm=reward-model {ADAM} {PAIRS}"),
    "mixed-tokens": cached(f"algorithm=sft {ADAM} {SOURCES} data.max_length=90"),
    # With no output_dir, the name of the sweep's folder is a hash of the command.
    "sweep": Scenario(f"{SWEEP} loss.beta=0.3,0.5", f"{SWEEP} loss.beta=0.5,0.1"),
    # The release goes on with the scenarios in this order, so the second time it scores `chats` after four steps.
    "eval": Scenario(EVAL, EVAL, keeps_run=False),
}
WITH_PLUGINS = {
    "trainer": new(f"{PLUGINS} algorithm=rft algorithm.n=3 {ADAM} {PROMPTS} {SHORT} {VOWELS}"),
    "on-policy-trainer": resumed(f"{PLUGINS} algorithm=reinforce {ADAM} {PROMPTS} {SHORT} {VOWELS} {HELD_OUT}"),
    "preference-loss": new(f"{PLUGINS} algorithm=dpo loss=square loss.target=2 {ADAM} {PAIRS}"),
    "policy-loss": new(f"{PLUGINS} {PPO} loss=unclipped"),
    "group-loss": new(f"{PLUGINS} algorithm=grpo algorithm.group_size=3 loss=cispo {ADAM} {PROMPTS} {SHORT} {VOWELS}"),
    "buffer": new(f"{PLUGINS} {PPO} buffer=halves"),
    "reward": resumed(f"{PLUGINS} algorithm=rloo reward=judge reward.letter=e {ADAM} {PAIRS} {SHORT}"),
    "optimizer-and-schedule": resumed(
        f"{PLUGINS} algorithm=sft optimizer=rmsprop optimizer.schedule=halving optimizer.decay_steps=4 {COMMON} {PAIRS}"
    ),
    "metric": new(f"algorithm=sft {ADAM} {PAIRS} {HELD_OUT} eval.metrics=[longest] eval.{SHORT}"),
}
# The release trained the turns of these chats that `loss: false` marks, so later versions get other numbers.
MARKED = f"algorithm=sft {ADAM} data.path={DATA}/marked.jsonl data.template=chatml"
CORRECTED = {
    "marked": resumed(f"{MARKED} data.eval_fraction=0.3"),
    "marked-stream": resumed(f"{MARKED} data.streaming=true data.window=3 data.shuffle=false"),
}
SCENARIOS = STORED | WITH_PLUGINS | CORRECTED


def perform(name, command):
    """Runs a command of a scenario: in this process where the Python API has it, and otherwise as a user would."""
    import alignlib

    words = command.replace("{out}", str(RUNS / name)).split()
    if words[0] in ("-m", "eval"):
        result = subprocess.run(
            [sys.executable, "-m", "alignlib", *words], cwd=ROOT, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stdout + result.stderr
    elif words[0] == "precompute":
        alignlib.Run(alignlib.compose(words[1:])).precompute()
    else:
        alignlib.Run(alignlib.compose(words)).train()


def go_on(name):
    """Runs a scenario's second command, and returns the folder that holds its results."""
    perform(name, SCENARIOS[name].then)
    if name == "sweep":
        (folder,) = RUNS.glob("sweep-*")
        return folder
    return RUNS / name


def with_plugins(environment):
    """`environment`, with one plugin file in ALIGNLIB_PLUGINS and one installed as a package's entry point."""
    paths = [environment.get("PYTHONPATH"), str(CODE / "site")]
    return environment | {"ALIGNLIB_PLUGINS": str(CODE / "metric.py"), "PYTHONPATH": ":".join(filter(None, paths))}


def _main(names):
    """One scenario's failure does not stop the others. Its traceback is left in `NAME.error` beside the runs."""
    import traceback

    gc.set_threshold(100_000)
    for name in names:
        try:
            go_on(name)
        except Exception:
            (RUNS / f"{name}.error").write_text(traceback.format_exc())


if __name__ == "__main__":
    _main(sys.argv[1:])
