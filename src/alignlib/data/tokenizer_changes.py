"""The built-in templates, and the changes to a tokenizer that a run's choice of template needs.

Each template is a Jinja chat template, so that it can be saved with the trained model's tokenizer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alignlib.core.errors import Problem
from alignlib.data.chat.defaults import has_defaults
from alignlib.data.settings import TEMPLATE_SUFFIXES, DataSettings

# Cache names hash the source of a template, so these texts must not change.
HH = r"""{%- for m in messages -%}
  {%- if m.role == 'system' -%}{{ m.content }}
  {%- elif m.role != 'assistant' -%}{{ '\n\nHuman: ' + m.content }}
  {%- else -%}{{ '\n\nAssistant: ' + m.content + (eos_token if loop.last and not add_generation_prompt else '') }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '\n\nAssistant:' }}{%- endif -%}"""

# One exchange is written with no markup. A longer chat needs the speakers' names, and is written as a transcript.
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
BY_SCHEMA = {"instructions": "alpaca", "transcripts": "hh", "chats": "hh"}  # for `data.template=auto`


@dataclass(frozen=True)
class TokenizerChanges:
    """What a run changes in its tokenizer. `choose_tokenizer_changes` makes it, and the exported model keeps it.

    Checkpoints store these fields by name.
    """

    chat_template: str | dict[str, str] | None = None  # None keeps the tokenizer's own
    special_tokens: Sequence[str] = ()  # added to the vocabulary if it lacks them
    eos_token: str | None = None
    stop_token: str | None = None  # the token with which the template ends a reply
    call_stop_token: str | None = None  # and a tool call, if that is another
    image_kwargs: dict[str, Any] = field(default_factory=dict)  # for the image processor that goes with it

    def apply(self, tokenizer: Any) -> None:
        """Changes a transformers tokenizer in place."""
        tokenizer.add_tokens(list(self.special_tokens), special_tokens=True)
        tokenizer.eos_token = self.eos_token or tokenizer.eos_token
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template


def choose_tokenizer_changes(
    settings: DataSettings, tokenizer: Any, schema: Callable[[], str], causal: bool
) -> TokenizerChanges:
    """The changes that `data.template` and `data.end_of_turn` ask for.

    `schema` returns the schema of the data's first row. It is a function so that the data is read only if needed.
    """
    name, ends = settings.template, [settings.end_of_turn] if settings.end_of_turn else []
    if name == "chat" and not tokenizer.chat_template:
        raise Problem(
            "data.template",
            f"data.template=chat, but {tokenizer.name_or_path} has no chat template. Try chatml or plain.",
        )
    own = str(tokenizer.chat_template)
    if name == "auto" and own.endswith(PLAIN) and not has_defaults(own):
        name = "plain"  # the model comes from an earlier run with the plain template
    if name in ("auto", "chat") and tokenizer.chat_template:
        return TokenizerChanges(None, ends, settings.end_of_turn)
    if name == "auto":
        name = BY_SCHEMA.get(schema(), "plain")
    elif name == "plain" and schema() == "transcripts":
        name = "hh"  # this template reproduces a transcript exactly
    if name not in NAMED:
        return TokenizerChanges(_read(name) if name.endswith(TEMPLATE_SUFFIXES) else name, ends, settings.end_of_turn)
    adds_bos = causal and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    opening = "{{ bos_token }}" if adds_bos else ""
    markers = ["<|im_start|>", "<|im_end|>"] if name == "chatml" else []
    return TokenizerChanges(opening + NAMED[name], [*markers, *ends], settings.end_of_turn)


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise Problem("data.template", f"data.template: {path} cannot be read as UTF-8 text ({error}).") from error
