"""The network for encoder-decoder models, such as T5."""

from collections.abc import Sequence

import torch
from torch import Tensor

from alignlib.core.batch import Row
from alignlib.models.network import Network, Tokens


class EncoderDecoderNetwork(Network):
    """A `Network` whose encoder reads the prompt and whose decoder writes the response. Its rows run padded."""

    @property
    def start_id(self) -> int:
        """The token that opens the decoder's input."""
        return self.model.config.decoder_start_token_id

    def encode(self, prompts: Tokens) -> dict[str, Tensor]:
        """Runs the encoder, once for each distinct prompt, and returns the decoder's keywords for what it attends to.

        The states are [prompts, longest prompt, hidden], and their mask is [prompts, longest prompt].
        """
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        inputs = self.padded(list(distinct))
        mask = self._finished(inputs["attention_mask"])
        states = self.model.get_encoder()(input_ids=inputs["input_ids"], attention_mask=mask).last_hidden_state
        indices = self.tensor([distinct[tuple(prompt)] for prompt in prompts])
        return {"encoder_hidden_states": states[indices], "encoder_attention_mask": inputs["attention_mask"][indices]}

    def decoder_prompt(self, prompt: Sequence[int]) -> Sequence[int]:
        return [self.start_id]

    def at_targets(self, rows: Sequence[Row]) -> Tensor:
        encoded = self.encode([row.prompt for row in rows])
        # The start token is attended to even where its id is the padding's, since the mask comes from lengths.
        inputs = self.padded([[self.start_id, *row.response[:-1]] for row in rows])
        inputs["attention_mask"] = self._finished(inputs["attention_mask"], causal=True)
        encoded["encoder_attention_mask"] = self._finished(encoded["encoder_attention_mask"])
        states = self.model.get_decoder()(**inputs, **encoded, use_cache=False).last_hidden_state
        wanted = [(index, position) for index, row in enumerate(rows) for position in range(len(row.response))]
        return states[tuple(self.tensor(wanted).T)]

    def _finished(self, padding_mask: Tensor, causal: bool = False) -> Tensor:
        """A [rows, keys] mask as one to add to the scores, [rows, 1, queries or 1, keys], if the model takes that.

        transformers uses that form as it is. The other it would first read on the host, which waits for a GPU.
        """
        if not self.architecture.takes_finished_masks:
            return padding_mask
        visible = padding_mask[:, None, None]
        if causal:
            visible = visible.expand(-1, -1, padding_mask.shape[1], -1).tril()
        dtype = self.model.get_input_embeddings().weight.dtype
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(visible == 0, torch.finfo(dtype).min)

    @property
    def _head_input_scale(self) -> float:
        """T5 scales its head's input. The head has no bias, so we can scale its output instead."""
        config = self.model.config
        return config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0

    def _own_logits(self, token: int) -> Tensor:
        inputs = {"input_ids": self.tensor([[token]]), "decoder_input_ids": self.tensor([[self.start_id]])}
        return self.model(**inputs, use_cache=False).logits
