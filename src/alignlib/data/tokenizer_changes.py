"""Which template a run speaks. Each is a Jinja chat template, so the trained model's tokenizer can carry it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignlib.core.errors import UserError
from alignlib.data.settings import TEMPLATE_SUFFIXES, DataSettings

HH = r"""{%- for m in messages -%}
  {%- if m.role == 'system' -%}{{ m.content }}
  {%- elif m.role != 'assistant' -%}{{ '\n\nHuman: ' + m.content }}
  {%- else -%}{{ '\n\nAssistant: ' + m.content + (eos_token if loop.last and not add_generation_prompt else '') }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '\n\nAssistant:' }}{%- endif -%}"""

# A longer chat would be unreadable with no names, so it is written as a transcript.
PLAIN = (
    r"""{%- if messages | length <= (1 if add_generation_prompt else 2) and messages[0].role == 'user' -%}
  {%- for m in messages -%}{{ m.content + (eos_token if m.role == 'assistant' else '') }}{%- endfor -%}
{%- else -%}"""
    + HH
    + "{%- endif -%}"
)

ALPACA = r"""{%- if messages[0].role != 'system' -%}
  {{ 'Below is an instruction that describes a task' }}
  {%- if messages[0].input -%}{{ ', paired with an input that provides further context' }}{%- endif -%}
  {{ '. Write a response that appropriately completes the request.' }}
{%- endif -%}
{%- for m in messages -%}
  {%- if m.role == 'system' -%}{{ m.content }}
  {%- elif m.role == 'assistant' -%}{{ '\n\n### Response:\n' + m.content + eos_token }}
  {%- elif m.input -%}{{ '\n\n### Instruction:\n' + m.instruction + '\n\n### Input:\n' + m.input }}
  {%- else -%}{{ '\n\n### Instruction:\n' + m.content }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '\n\n### Response:\n' }}{%- endif -%}"""

CHATML = r"""{%- for m in messages -%}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\n' }}{%- endif -%}"""

NAMED = {"plain": PLAIN, "alpaca": ALPACA, "hh": HH, "chatml": CHATML}
BY_LAYOUT = {"instructions": "alpaca", "transcripts": "hh", "chats": "hh"}


@dataclass(frozen=True)
class TokenizerChanges:
    """What a run changes in its tokenizer, all of which is saved with the model."""

    chat_template: str | None = None  # None keeps the tokenizer's own
    special_tokens: Sequence[str] = ()  # those that it lacks are added
    eos_token: str | None = None
    stop_token: str | None = None  # the one with which the template ends a reply

    def apply(self, tokenizer: Any) -> None:
        tokenizer.add_tokens(list(self.special_tokens), special_tokens=True)
        tokenizer.eos_token = self.eos_token or tokenizer.eos_token
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template


def choose_tokenizer_changes(
    settings: DataSettings, tokenizer: Any, layout: Callable[[], str], causal: bool
) -> TokenizerChanges:
    """`layout` is that of the data's first row."""
    name, ends = settings.template, [settings.end_of_turn] if settings.end_of_turn else []
    if name == "chat" and not tokenizer.chat_template:
        raise UserError(f"data.template=chat, but {tokenizer.name_or_path} has no chat template. Try chatml or plain.")
    if name == "auto" and str(tokenizer.chat_template).endswith(PLAIN):
        name = "plain"
    if name in ("auto", "chat") and tokenizer.chat_template:
        return TokenizerChanges(None, ends, settings.end_of_turn)
    if name == "auto":
        name = BY_LAYOUT.get(layout(), "plain")
    elif name == "plain" and layout() == "transcripts":
        name = "hh"  # which writes a transcript as it stands
    if name not in NAMED:
        return TokenizerChanges(_read(name) if name.endswith(TEMPLATE_SUFFIXES) else name, ends, settings.end_of_turn)
    opens = causal and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    markers = ["<|im_start|>", "<|im_end|>"] if name == "chatml" else []
    return TokenizerChanges("{{ bos_token }}" * opens + NAMED[name], [*markers, *ends], settings.end_of_turn)


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"data.template: {path} cannot be read as UTF-8 text ({error}).") from error
