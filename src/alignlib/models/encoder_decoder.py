"""Encoder-decoder models, such as T5. They run padded, and the encoder reads each prompt once."""

from collections.abc import Sequence

from torch import Tensor

from alignlib.core.batch import Row
from alignlib.models.network import Network, Tokens


class EncoderDecoderNetwork(Network):
    @property
    def start_id(self) -> int:
        return self.model.config.decoder_start_token_id

    def encode(self, prompts: Tokens) -> dict[str, Tensor]:
        """What the decoder attends to, for each of the prompts."""
        distinct = {prompt: at for at, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        inputs = self.padded(list(distinct))
        states = self.model.get_encoder()(**inputs).last_hidden_state
        owners = self.tensor([distinct[tuple(prompt)] for prompt in prompts])
        return {"encoder_hidden_states": states[owners], "encoder_attention_mask": inputs["attention_mask"][owners]}

    def decoder_prompt(self, prompt: Sequence[int]) -> Sequence[int]:
        return [self.start_id]

    def at_targets(self, rows: Sequence[Row]) -> Tensor:
        encoded = self.encode([row.prompt for row in rows])
        # The start token is attended to even where its id is the padding's, since the mask comes from lengths.
        inputs = self.padded([[self.start_id, *row.response[:-1]] for row in rows])
        states = self.model.get_decoder()(**inputs, **encoded, use_cache=False).last_hidden_state
        places = [(index, at) for index, row in enumerate(rows) for at in range(len(row.response))]
        return states[tuple(self.tensor(places).T)]

    @property
    def _head_input_scale(self) -> float:
        """T5's head has no bias, so scaling its input is scaling its product."""
        config = self.model.config
        return config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0

    def _own_forward(self, token: int) -> Tensor:
        inputs = {"input_ids": self.tensor([[token]]), "decoder_input_ids": self.tensor([[self.start_id]])}
        return self.model(**inputs, use_cache=False).logits
