"""Episodes whose replies are given, in place of a sampler's."""

from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass

import numpy
import torch

from alignlib import Record, Row
from alignlib.core.validation import validated
from alignlib.distributed.ranks import Ranks
from alignlib.environments.catalogue import Catalogue
from alignlib.environments.player import Player
from alignlib.environments.replies import ReplyReader
from alignlib.environments.settings import EnvironmentSettings
from alignlib.generation.generator import Request, Response
from alignlib.generation.rollouts import answered
from alignlib.models.settings import SamplingSettings
from support import chats, tiny

CODE = tiny.SUPPORT / "environments.py"
CHATML = chats.Family(
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "<|im_end|>",
    ("<|im_start|>",),
)


@dataclass
class Played:
    row: Row
    requests: list

    @property
    def episode(self):
        return self.row.episode

    @property
    def observations(self):
        return [turn["content"] for turn in self.episode.turns if turn["role"] != "assistant"]


def tools(*names):
    return {"tools": [f"{CODE}:{name}" for name in names]}


def custom(name, **more):
    return {"name": "custom", "target": f"{CODE}:{name}", **more}


def called(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def player_of(settings, template=None, context=8000):
    catalogue = Catalogue(validated("environment", EnvironmentSettings, settings))
    return Player(catalogue, ReplyReader(template or CHATML.template()), context, Ranks(torch.device("cpu")))


def play_all(player, scripts, records, max_new_tokens=1000):
    """A reply is its ids, or a text that gets the stop token. It is cut at its request's limit."""
    template, requests = player.reader.template, [[] for _ in scripts]

    def ask(index, request):
        reply = scripts[index][len(requests[index])]
        requests[index].append(request)
        ids = template.tokenizer.encode(reply + template.end, add_special_tokens=False) if type(reply) is str else reply
        kept, future = ids[: request.limit], Future()
        future.set_result(Response(kept, {"entropy": [0.0] * len(kept)}, stopped=kept == ids))
        return future

    asked = {at: Request([1], (at,), None, record, (at,)) for at, record in enumerate(records)}
    responses = [each.result(60) for each in player.start(asked, SamplingSettings(max_new_tokens), ask).values()]
    return [
        Played(answered(Row([1], record=record), numpy.array(each.tokens), each.stopped, False, each.episode), own)
        for each, record, own in zip(responses, records, requests, strict=True)
    ]


def play(settings, *replies, template=None, record=None, context=8000, max_new_tokens=1000, **columns):
    with closing(player_of(settings, template, context)) as player:
        player.connect()
        return play_all(player, [replies], [record or Record("Q", columns, "row 1")], max_new_tokens)[0]
