"""Small rows and templates for the tests of data, and ways to look at what became of them."""

from support import tiny

# Writes <u>hi</s><a>yo</s> and a line feed, after a system text of its own.
CHAT = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<y>Be kind.</s>{% endif %}{% for m in messages %}"
    "{{ {'system': '<y>', 'user': '<u>', 'assistant': '<a>'}[m.role] + m.content + '</s>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
# Writes u:hi</s>a:yo</s>, with the first letter of each role.
SHORT = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + '</s>' }}{% endfor %}{{ 'a:' * add_generation_prompt }}"
)


def chat(*texts):
    """Messages that alternate between the user and the assistant."""
    return [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]


def shown(inputs):
    """Each training row as text, with its trained tokens [[like this]]."""
    decode, texts = inputs.template.tokenizer.decode, []
    for row in inputs.data.batch(1, 100).rows:
        marked = (
            f"[[{decode(token)}]]" if at in row.trained else decode(token) for at, token in enumerate(row.response)
        )
        texts.append(decode(row.prompt) + "".join(marked).replace("]][[", ""))
    return texts


def prompts(examples):
    """The text of each example's prompt."""
    return [example.rows[0].record.prompt for example in examples]


def everything(inputs):
    """The prompts of the whole first epoch."""
    return prompts(inputs.data.train.take(1, 10**6))


def numbered(path, count, prefix=""):
    """Writes a file of pairs whose prompts are `prefix` and a number."""
    return tiny.write_rows(path, [{"prompt": f"{prefix}{at}", "chosen": "y", "rejected": "n"} for at in range(count)])
