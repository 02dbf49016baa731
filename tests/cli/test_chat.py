"""`alignlib chat`, against transformers' own generation."""

import io

import transformers
from support import tiny

from alignlib.cli.main import main

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"


def test_each_reply_follows_the_turns_before_it_until_they_are_cleared(tmp_path, monkeypatch, capfd):
    folder = tiny.save_model(tmp_path, "llama", seed=2, tokenizer=tiny.make_tokenizer(chat_template=TEMPLATE))
    monkeypatch.setattr("sys.stdin", io.StringIO("the soup\n\nand then\n/clear\nand then\n/exit\nunread\n"))
    assert main(["chat", str(folder), "sampling.greedy=true", "sampling.max_new_tokens=6"]) == 0
    tokenizer, plain = transformers.AutoTokenizer.from_pretrained(folder), tiny.plain_model(folder)

    def reply(*texts):
        turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        written = plain.generate(inputs, do_sample=False, max_new_tokens=6)[0, inputs.shape[1] :]
        return tokenizer.decode(written, skip_special_tokens=True)

    expected = [reply("the soup"), reply("the soup", reply("the soup"), "and then"), reply("and then")]
    assert capfd.readouterr().out.splitlines()[-3:] == expected
    assert len(set(expected)) == 3


def test_chat_names_what_is_missing(model, capfd):
    assert main(["chat"]) == 2
    assert "Name the model" in capfd.readouterr().err
    assert main(["chat", str(model("llama", labels=1))]) == 2
    assert "reward model" in capfd.readouterr().err
    for key, message in (("model=gpt2", "name another"), ("output_dir=out", "makes no run folder")):
        assert main(["chat", str(model()), key]) == 2
        assert message in capfd.readouterr().err
