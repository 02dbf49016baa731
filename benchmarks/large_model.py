"""One PPO step of a random model with OPT-1.3B's shape, with LoRA on two ZeRO-3 ranks, and its peak memory."""

import json
import random
import subprocess
import sys
import tempfile
from multiprocessing import get_context
from pathlib import Path

from random_models import save_model, text

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 4, 64, 32


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        # In a process of its own, so that its memory is free again.
        maker = get_context("spawn").Process(target=save_model, args=[work / "start", "1.3b"])
        maker.start()
        maker.join()
        prompts = (text(PROMPT_TOKENS, random.Random(row)) for row in range(PROMPTS))
        (work / "prompts.txt").write_text("\n".join(prompts))
        (work / "reward.py").write_text(
            "def sevens(responses):\n    return [text.count('7') / 32 for text in responses]\n"
        )
        arguments = (
            f"algorithm=ppo parallel=zero3 parallel.devices=2 model=opt-1.3b model.path={work / 'start'} "
            f"model.lora.rank=16 data.path={work / 'prompts.txt'} sampling.max_new_tokens={NEW_TOKENS} "
            f"reward=function reward.target={work / 'reward.py'}:sevens output_dir={work / 'run'}"
        )
        subprocess.run([sys.executable, "-m", "alignlib", *arguments.split(), *sys.argv[1:]], check=True)
        print((work / "run" / "metrics.jsonl").read_text(), end="")
        print("Peak memory of each rank in GiB:", json.loads((work / "run" / "run.json").read_text())["peak_memory_gb"])


if __name__ == "__main__":
    main()
