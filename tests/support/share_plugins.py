"""A trainer that counts each rank's work on the host, and a reward that needs all the texts."""

import json
import pickle
from dataclasses import dataclass
from unittest import mock

import torch

import alignlib
from alignlib.data.encoder import Encoder
from alignlib.data.template import Template
from alignlib.distributed import arrays
from alignlib.trainers.grpo import GRPO


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@alignlib.register("trainer", "counted-grpo")
@dataclass
class CountedGRPO(GRPO):
    """Logs the highest count of any rank."""

    def step(self, run, prompts):
        with (
            mock.patch.object(arrays, "PIECE", 50),  # so that rows span the pieces of an exchange
            spy(Template, "response_text") as decode,
            spy(Encoder, "encode") as encode,
            spy(torch.distributed, "all_gather_object") as gather,
        ):
            super().step(run, prompts)
        counts = {
            "rows_decoded": decode.call_count,
            "rows_tokenised": encode.call_count,
            "bytes_pickled": sum(len(pickle.dumps(call.args[1])) for call in gather.call_args_list),
        }
        run.log(**{name: max(run.ranks.gather(count)) for name, count in counts.items()})


@alignlib.register("reward", "test-whole-batch")
@dataclass
class WholeBatch(alignlib.Reward):
    """A text's place in the sorted batch. JSON accepts only real lists."""

    def __call__(self, run, rows, responses):
        texts, tokens = json.loads(json.dumps([responses, [row.response for row in rows]]))
        assert all(type(token) is int for row in rows for token in row.response) and all(tokens)
        return [sorted(texts).index(text) for text in texts]
