"""The peak memory of one KD step at a vocabulary of 150,000, by the tokens of its micro-batch."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY, ROW = 150_000, 256

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        backend = Tokenizer(models.WordLevel({"a": 0, "</s>": 1} | {f"w{at}": at for at in range(2, VOCABULARY)}, "a"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(work / "model")
        config = transformers.GPT2Config(
            vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=1
        )
        transformers.GPT2LMHeadModel(config).save_pretrained(work / "model")
        rows = [{"prompt": f"w{at + 2}", "completion": " w9" * (ROW - 1)} for at in range(16)]
        (work / "rows.json").write_text(json.dumps(rows))
        for count in (2, 16):
            words = "algorithm=kd model.path=model teacher.path=model data.path=rows.json data.cache_dir=cache"
            words += f" train.max_steps=1 train.batch_size={count} train.micro_batch_tokens=8192 output_dir=run{count}"
            subprocess.run(
                [sys.executable, "-m", "alignlib", *words.split()], cwd=work, check=True, stdout=subprocess.DEVNULL
            )
            (peak,) = json.loads((work / f"run{count}/run.json").read_text())["peak_memory_gb"]
            logits = count * ROW * VOCABULARY * 4 / 2**30
            print(f"{count * ROW:>5} targets: peak {peak} GiB, where one tensor of their logits is {logits:.2f} GiB")
