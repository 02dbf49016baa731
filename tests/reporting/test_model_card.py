"""The model card of an export."""

import re

from huggingface_hub import ModelCard
from support import tiny
from torch.testing import assert_close


def test_the_model_card_says_what_was_done_and_its_command_repeats_it(ppo, prompts_file, tmp_path):
    folder = tiny.train(*ppo, f"data.eval_path={prompts_file}", "model.lora.rank=2")
    card = ModelCard.load(folder / "model/README.md")
    first, last = (line["eval/reward"] for line in tiny.read_lines(folder / "metrics.jsonl") if "loss" not in line)
    assert (card.data.tags, card.data.base_model) == (["alignlib", "ppo"], None)  # a folder is no hub name
    assert re.search(rf"reward +{first:.4g} +{last:.4g}\n", card.text) and str(prompts_file) in card.text
    assert ModelCard.load(folder / "adapter/README.md").data.library_name == "peft"
    file = re.search(r"    alignlib (\S+yaml)", card.text)[1]
    again = tiny.train(str(folder / "model" / file), f"output_dir={tmp_path / 'again'}")
    assert_close(tiny.weights(again), tiny.weights(folder), atol=0, rtol=0)
