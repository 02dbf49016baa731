"""LoRA on a real mixture of experts, beside TRL. docs/models.md has the figures.

    python benchmarks/experts.py DOLLY.jsonl.gz

Both sides take the same rows in the same order, in fp32, and adapt attention and the experts at rank 8.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TRL = Path(__file__).resolve().parents[1] / ".venv-trl"
STEPS, BATCH, HELD_OUT, RATE = 8, 4, 16, 5e-4
MODULES, WEIGHTS = ["q_proj", "k_proj", "v_proj", "o_proj"], ["experts.gate_up_proj", "experts.down_proj"]


def write_rows(source, home):
    with gzip.open(source, "rt") as file:
        rows = [
            row for row in map(json.loads, file) if len(row["instruction"] + row["context"] + row["response"]) < 900
        ]
    chats = [
        {
            "prompt": [{"role": "user", "content": f"{row['instruction']}\n\n{row['context']}".strip()}],
            "completion": [{"role": "assistant", "content": row["response"]}],
        }
        for row in rows[: STEPS * BATCH + HELD_OUT]
    ]
    for name, own in (("train", chats[HELD_OUT:]), ("test", chats[:HELD_OUT])):
        (home / f"{name}.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in own))


def ours(home):
    words = [f"model.path={MODEL}", f"data.path={home}/train.jsonl", f"data.eval_path={home}/test.jsonl"]
    words += ["model.lora.rank=8", f"model.lora.target_modules=[{','.join(MODULES)}]", "data.shuffle=false"]
    words += [f"model.lora.target_parameters=[{','.join(WEIGHTS)}]", f"train.batch_size={BATCH}", "parallel=single"]
    words += [f"optimizer.lr={RATE}", "checkpoint.at_end=false", "export.dtype=bf16", f"output_dir={home}/run"]
    subprocess.run([sys.executable, "-m", "alignlib", "algorithm=sft", *words], check=True)
    lines = [json.loads(line) for line in (home / "run/metrics.jsonl").read_text().splitlines()]
    steps = [line for line in lines if "loss" in line]
    print("alignlib: losses", [round(line["loss"], 3) for line in steps])
    print(f"alignlib: {sum(line['seconds'] for line in steps):.1f} s, {steps[-1]['peak_memory_gb']:.1f} GiB")
    print("alignlib: held-out loss", [round(line["eval/loss"], 3) for line in lines if "eval/loss" in line])


def trl_side(home):
    import resource

    import datasets
    import peft
    import trl

    rows = datasets.Dataset.from_list(list(map(json.loads, (home / "train.jsonl").read_text().splitlines())))
    settings = trl.SFTConfig(
        str(home / "trl"),
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        router_aux_loss_coef=0.0,  # TRL's balancing loss fails on Granite's config
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        model_init_kwargs={"dtype": "float32"},
    )
    lora = peft.LoraConfig(r=8, lora_alpha=8, target_modules=MODULES, target_parameters=WEIGHTS)
    trainer = trl.SFTTrainer(MODEL, settings, train_dataset=rows, peft_config=lora)
    started = time.perf_counter()
    trainer.train()
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print("TRL: losses", [round(line["loss"], 3) for line in trainer.state.log_history if "loss" in line])
    print(f"TRL: {seconds:.1f} s, {peak:.1f} GiB")


def main(source):
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(source, Path(scratch))
        ours(Path(scratch))
        command = [TRL / "bin/python", __file__, "--trl", scratch]
        # The default loss of TRL 1.12 leaves out Granite's `logits_scaling`.
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(TRL / "trl-1.20.0")}, check=True)


if __name__ == "__main__":
    trl_side(Path(sys.argv[2])) if sys.argv[1] == "--trl" else main(sys.argv[1])
