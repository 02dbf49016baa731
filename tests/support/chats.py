"""Tokenizers for chat templates, and the shortest way from raw rows to what is trained under one."""

import json
from dataclasses import dataclass
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from alignlib.data.example_builder import ExampleBuilder
from alignlib.data.limits import Limits
from alignlib.data.settings import Columns, DataSettings
from alignlib.data.template import Template

SHARED_DATA = Path(__file__).parents[3] / "shared/data"


@dataclass(frozen=True)
class Family:
    """A chat template with its model's tokens."""

    source: str
    eos: str
    special: tuple = ()
    other_stops: tuple = ()
    bos: str | None = None

    def tokenizer(self):
        """It spells any text, a byte at a time."""
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token=self.bos, eos_token=self.eos, chat_template=self.source
        )
        tokenizer.add_tokens([*self.special, *self.other_stops], special_tokens=True)
        return tokenizer

    @property
    def stops(self):
        return (self.eos, *self.other_stops)

    def template(self, **kwargs):
        tokenizer = self.tokenizer()
        return Template(tokenizer, kwargs=kwargs, stop_ids=tokenizer.convert_tokens_to_ids(list(self.stops)))


def _own(name, *tokens, **more):
    return name, Family((Path(__file__).parents[1] / f"data/templates/{name}.jinja").read_text(), *tokens, **more)


FAMILIES = dict(
    [
        _own("dated", "<e>", ("<h>",), bos="<s>"),
        _own("forgets", "<e>", ("<h>",)),
        _own("opens", "<e>", ("<h>", "<c>")),
        _own("unclosed", "</s>", ("<s>", "<a>"), ("<u>", "<t>")),
        _own("channels", "<return>", ("<h>", "<m>", "<e>"), ("<call>",)),
        _own("switched", "</s>", ("<h>", "<on>", "<ch>", "</ch>", "</r>"), ("<e>", "<r>")),
        _own("parts", "</s>", ("<e>", "[THINK]", "[/THINK]")),
    ]
)


def user(content, **more):
    return {"role": "user", "content": content, **more}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(content="", x=1, number=1, **more):
    made = {"id": f"call{number:05}", "type": "function", "function": {"name": "add", "arguments": {"x": x}}}
    return reply(content, tool_calls=[made], **more)


def result(content, number=1):
    return {"role": "tool", "content": content, "name": "add", "tool_call_id": f"call{number:05}"}


_X = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds one.", "parameters": _X}}]


def real_families():
    """The publishers' own templates by name, where the shared data is present."""
    folder = SHARED_DATA / "templates"
    listed = json.loads((folder / "tokens.json").read_text()) if folder.exists() else {}
    return {name: Family((folder / f"{name}.jinja").read_text(), **tokens) for name, tokens in listed.items()}


def build(template, kind, *rows, columns=None, **settings):
    """The token rows of some raw rows, and the stats."""
    builder = ExampleBuilder(kind, template, Limits(), DataSettings(**settings), columns or Columns())
    examples, stats = builder([(f"row {number}", row) for number, row in enumerate(rows, 1)])
    return [row for example in examples for row in example.rows], stats


def trained(template, row, kind="replies", **settings):
    """Each token row of one raw row as text, with its trained tokens [[like this]]."""
    texts = []
    for made in build(template, kind, row, **settings)[0]:
        text, done = template.tokenizer.decode(made.prompt), 0
        for start, end in [*made.ignored, (len(made.response), None)] if made.response else []:
            text += f"[[{template.tokenizer.decode(made.response[done:start])}]]"
            text, done = text + template.tokenizer.decode(made.response[start:end]), end
        texts.append(text)
    return texts
