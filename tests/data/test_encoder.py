"""Token boundaries, and special tokens that a text spells. Trained text is written [[like this]]."""

import pytest
from support.data_rows import SHORT, chat, shown
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from alignlib.core.batch import Record, Row
from alignlib.data.template import Template
from alignlib.data.tokenizer_changes import PLAIN


def test_no_token_spans_the_end_of_the_prompt(read):
    rows = [{"prompt": "ab", "chosen": "c", "rejected": "cd"}]
    for algorithm in ("sft", "dpo"):
        inputs = read(rows, algorithm, merges=(("b", "c"),))
        assert inputs.template.tokenizer.tokenize("abc") == ["a", "bc"]
        assert shown(inputs) == ["<s>ab[[c</s>]]", "<s>ab[[cd</s>]]"][: 2 if algorithm == "dpo" else 1]
        assert (
            inputs.data.batch(1, 1).rows[0].prompt
            == read(rows, "ppo", merges=(("b", "c"),)).data.batch(1, 1).rows[0].prompt
        )


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "reward-model", "ppo", "lm"])
@pytest.mark.parametrize("template", [None, SHORT])
def test_a_special_tokens_spelling_stays_text_unless_the_text_is_formatted(algorithm, template, read, caplog):
    def count(*arguments):
        inputs = read([{"prompt": "a<x>b", "chosen": "c<x>d", "rejected": "e"}], algorithm, *arguments, **tokenizer)
        row = inputs.data.batch(1, 1).rows[0]
        assert "a<x>b" in inputs.template.tokenizer.decode(row.prompt + row.response)
        return (row.prompt + row.response).count(inputs.template.tokenizer.convert_tokens_to_ids("<x>"))

    tokenizer = {"chat_template": template, "extra": ("<x>",)}
    assert count() == 0
    assert "Kept 1 row that spell" in caplog.text
    assert count("data.formatted=true") == (1 if algorithm == "ppo" else 2)


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepiece_neither_adds_a_space_to_a_reply_nor_drops_one(scheme):
    backend = Tokenizer(
        models.BPE({token: at for at, token in enumerate(["</s>", "▁", "a", "b", "\n", "▁a"])}, [("▁", "a")])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme=scheme), decoders.Metaspace()
    template = Template(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=PLAIN))
    for reply, ids in (("a", [2, 0]), (" a", [5, 0])):
        (row,) = template.rows(Record("a"), chat("", reply)[1:])
        assert (row.prompt, row.response) == ([5], ids)
        assert template.response_text(Row([5], ids, stopped=True)) == reply
