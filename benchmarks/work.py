"""The kinds of work that speed.py times: their rows, alignlib's arguments, and the products that they need."""

import gzip
import itertools
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

NEW_TOKENS, LONGEST_PROMPT, LONGEST_ROW, GROUP = 48, 192, 383, 8
UNEVEN_MEAN, UNEVEN_LIMIT = 64, 768


@dataclass(frozen=True)
class Kind:
    rows: str
    batch: int
    steps: int  # timed, after one that is not
    arguments: str
    trl: str  # its fastest release for this work
    trl_micro_batch: int


SAMPLING = f"sampling.max_new_tokens={NEW_TOKENS}"
GRPO = f"algorithm.group_size={GROUP} reward=function reward.target={Path(__file__).parent}/reward.py:variety"
UNEVEN = f"{GRPO} model.path={{work}}/stopping sampling.max_new_tokens={UNEVEN_LIMIT} sampling.cache_tokens=8192"
KINDS = {
    "grpo": Kind("prompts", 4, 3, f"{GRPO} {SAMPLING}", "1.20.0", 2),
    "ppo": Kind("prompts", 16, 3, f"{SAMPLING} reward=model reward_model.path={{work}}/scorer", "1.12.0", 4),
    "dpo": Kind("pairs", 8, 4, "", "1.12.0", 1),
    "sft": Kind("replies", 8, 4, "", "1.20.0", 1),
    "reward-model": Kind("pairs", 8, 4, "", "1.20.0", 1),
    "kd": Kind("replies", 8, 4, "teacher.path={teacher} algorithm.kd_ratio=1", "1.20.0", 1),
    "grpo-uneven": Kind("prompts", 16, 1, UNEVEN, "1.20.0", 2),
}


@dataclass
class Work:
    folder: Path
    model: str
    teacher: str

    def prepare(self, dolly: Path, pairs: Path, skip: int) -> None:
        """The same rows and the same reward model for both libraries."""
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        short_pairs = [row for row in map(_pair, _read(pairs, skip)) if row and self._longest(row) <= LONGEST_ROW]
        self.rows = {
            "replies": [row for row in map(_reply, _read(dolly, skip)) if self._longest(row) <= LONGEST_ROW],
            "pairs": short_pairs,
            "prompts": [
                {"prompt": row["prompt"]} for row in short_pairs if self._count(row["prompt"]) <= LONGEST_PROMPT
            ],
        }
        for name, rows in self.rows.items():
            (self.folder / f"{name}.json").write_text(json.dumps(rows))
        torch.manual_seed(0)
        scorer = transformers.AutoModelForSequenceClassification.from_pretrained(
            self.model, num_labels=1, dtype=torch.float32
        )
        for each in (scorer, self.tokenizer):
            each.save_pretrained(self.folder / "scorer")
        stopping = transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        stopping.generation_config.eos_token_id = [self.tokenizer.eos_token_id, *self._stop_tokens()]
        for each in (stopping, self.tokenizer):
            each.save_pretrained(self.folder / "stopping")

    def _stop_tokens(self) -> list[int]:
        """Tokens that are each rare in the replies, and together one in `UNEVEN_MEAN`. Lengths are then geometric."""
        texts = [row["chosen"] for row in self.rows["pairs"]]
        counts = Counter(itertools.chain.from_iterable(self.tokenizer(texts).input_ids))
        rare = [token for token in sorted(counts) if counts[token] < counts.total() / 2000]
        return rare[:: round(UNEVEN_MEAN * sum(counts[token] for token in rare) / counts.total())]

    def arguments(self, name: str, steps: int) -> list[str]:
        kind = KINDS[name]
        return (
            f"algorithm={_algorithm(name)} model.path={self.model} data.path={self.folder / kind.rows}.json "
            f"data.template=plain data.shuffle=false train.batch_size={kind.batch} train.max_steps={steps + 1} "
            "checkpoint.at_end=false " + kind.arguments.format(work=self.folder, teacher=self.teacher)
        ).split()

    def flops(self, name: str, lines: list[dict]) -> float:
        """Of the linear layers in these steps, with nothing done twice and nothing done that is not read."""
        kind, name, tokens = KINDS[name], _algorithm(name), sum(line["tokens"] for line in lines)
        rows = self.rows[kind.rows][kind.batch * (lines[0]["step"] - 1) : kind.batch * lines[-1]["step"]]
        sequences = len(rows) * {"grpo": GROUP, "dpo": 2, "reward-model": 2}.get(name, 1)
        targets = tokens - sum(self._count(row["prompt"]) for row in rows)
        (trunk, last, head), run = _sizes(self.model), tokens - sequences  # a last token predicts nothing
        scoring, values = trunk * tokens + last * sequences, trunk * run + last * targets
        language = values + head * targets
        if name == "kd":
            trunk, last, head = _sizes(self.teacher)
            return 2 * (3 * language + trunk * run + (last + head) * targets)
        # A backward pass costs two forward ones.
        passes = {"grpo": 4 * language, "ppo": 5 * language + 4 * values + scoring, "reward-model": 3 * scoring}
        return 2 * (passes | {"dpo": 4 * language, "sft": 3 * language})[name]

    def _count(self, text: str) -> int:
        return len(self.tokenizer(text).input_ids)

    def _longest(self, row: dict) -> int:
        return max(self._count(row["prompt"] + text) for key, text in row.items() if key != "prompt")


def _algorithm(name: str) -> str:
    return name.removesuffix("-uneven")


def _sizes(path: str) -> tuple[int, int, int]:
    """The weights in the blocks' matrices but for the last feed-forward, in that, and in the head."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config := transformers.AutoConfig.from_pretrained(path))
    matrices = {name: each.numel() for name, each in model.named_parameters() if each.dim() == 2}
    last = sum(size for name, size in matrices.items() if f".{config.num_hidden_layers - 1}.mlp." in name)
    blocks = sum(size for name, size in matrices.items() if any(map(str.isdigit, name.split("."))))
    return blocks - last, last, model.get_output_embeddings().weight.numel()


def _read(path: Path, skip: int) -> list[dict]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in itertools.islice(file, skip, skip + 1000)]


def _reply(row: dict) -> dict:
    prompt = "\n\n".join(filter(None, (row["instruction"], row["context"], "Answer:")))
    return {"prompt": prompt, "completion": f" {row['response'].strip()}"}


def _pair(row: dict) -> dict | None:
    prompt = "".join(row["chosen"].rpartition("\n\nAssistant:")[:2])
    replies = {side: row[side].removeprefix(prompt) for side in ("chosen", "rejected")}
    usable = (
        row["rejected"].startswith(prompt) and all(map(str.strip, replies.values())) and len(set(replies.values())) > 1
    )
    return {"prompt": prompt, **replies} if usable else None
