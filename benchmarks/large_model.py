"""One PPO step of a random model with OPT-1.3B's shape, with LoRA on two ZeRO-3 ranks, and its peak memory."""

import json
import random
import subprocess
import sys
import tempfile
from multiprocessing import get_context
from pathlib import Path

VOCABULARY, PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 50272, 4, 64, 32


def save_model(folder: Path) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w3"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    config = transformers.OPTConfig(
        vocab_size=VOCABULARY, hidden_size=2048, ffn_dim=8192, num_hidden_layers=24, num_attention_heads=32
    )
    transformers.OPTForCausalLM(config).to(torch.float16).save_pretrained(folder)  # as the real one is stored


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        # In a process of its own, so that its memory is free again.
        maker = get_context("spawn").Process(target=save_model, args=[work / "start"])
        maker.start()
        maker.join()
        words = [f"w{index}" for index in range(4, VOCABULARY)]
        prompts = (" ".join(random.Random(row).sample(words, PROMPT_TOKENS)) for row in range(PROMPTS))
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
