"""A run's teachers as far as text is concerned: each one's template, and for a served one its server."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from alignlib.core.batch import Record
from alignlib.core.endpoint import Endpoint
from alignlib.core.errors import Problem, RunError, UserError
from alignlib.core.streams import Key, stream
from alignlib.data.columns import cell
from alignlib.data.loading import Data
from alignlib.data.template import Template
from alignlib.data.token_bytes import token_bytes
from alignlib.generation.vllm.rows import BAN, MOST_BANNED
from alignlib.models.settings import SamplingSettings, TeacherSettings
from alignlib.models.source import ModelSource

PROBE = "Tokens, 123 and naïve 汉字."
CHECKED_ROWS = 256  # of a stream


def stop_ids_of(template: Template) -> set[int]:
    """The ids that end a reply in this template, or at which its model says that it stops."""
    tokenizer = template.tokenizer
    return {tokenizer.eos_token_id, *template.stop_ids, *tokenizer.convert_tokens_to_ids(list(template.stops.all))}


@dataclass(eq=False)
class Teacher:
    """One teacher. `RunPlan.teachers` has them."""

    source: ModelSource  # of a served one, only the config and the tokenizer are read
    template: Template  # the student's own object if it reads the student's rows as they are
    server: "TeacherServer | None" = None

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return token_bytes(self.template.tokenizer)


@dataclass(frozen=True)
class Teachers:
    """The teachers by their value in `column`. With no column there is one, under the empty name."""

    by_value: dict[str, Teacher]
    column: str | None = None

    @classmethod
    def served(
        cls,
        settings: TeacherSettings,
        sources: Mapping[str, ModelSource],
        template_of: Callable[[ModelSource], Template],
    ) -> "Teachers":
        by_value = {}
        for value, (key, url) in settings.servers.items():
            server = TeacherServer(key, url, settings)
            by_value[value.strip().lower()] = Teacher(sources[key], template_of(sources[key]), server)
        return cls(by_value, settings.column)

    def of(self, record: Record) -> Teacher:
        value = "" if self.column is None else cell(record, self.column)
        if (teacher := self.by_value.get(str(value).strip().lower())) is None:
            found = f"has {value!r:.40} in {self.column}" if value is not None else f"has no {self.column}"
            raise UserError(
                f"{record.origin} {found}, and teacher.choices has {', '.join(self.by_value)}. Fix the row."
            )
        return teacher

    @property
    def are_served(self) -> bool:
        return all(each.server for each in self.by_value.values())

    def check_rows(self, data: Data) -> None:
        """Refuses a row that chooses no teacher."""
        if self.column:
            rows = data.train.examples() if data.train.size else data.train.spare(CHECKED_ROWS, ("teachers",))
            for example in itertools.chain(rows, data.held_out):
                self.of(example.rows[0].record)

    def check_servers(self) -> None:
        for teacher in self.by_value.values():
            if teacher.server:
                teacher.server.check(teacher.source)


@dataclass(frozen=True)
class TeacherServer:
    """A vLLM server that runs a teacher. It is given token ids, so it applies no template of its own."""

    key: str
    url: str
    settings: TeacherSettings

    def check(self, source: ModelSource) -> None:
        """Refuses a server whose model has other tokens than `source`, and would misread every id."""
        answer = self._post(self._endpoint("/tokenize"), {"prompt": PROBE, "add_special_tokens": False})
        if answer.get("tokens") != source.tokenizer.encode(PROBE, add_special_tokens=False):
            message = (
                f"The model at {self.key}.url has other tokens than {source.path}. Set {self.key}.path to that model."
            )
            raise Problem(f"{self.key}.path", message)

    def log_probs(self, rows: Sequence[list[int]]) -> list[list[float]]:
        """For each row, the log-probability of every token but the first."""
        answers = self._complete([{"prompt": row, "max_tokens": 1, "prompt_logprobs": 0} for row in rows])
        try:
            return [_prompt_log_probs(row, answer) for row, answer in zip(rows, answers, strict=True)]
        except (LookupError, TypeError, ValueError) as error:
            raise RunError(
                f"{self.key}.url gave no prompt_logprobs for the tokens sent. It must be a vLLM server."
            ) from error

    def responses(
        self, prompts: Sequence[tuple[list[int], Key]], sampling: SamplingSettings, stops: list[int], padding: range
    ) -> list[tuple[list[int], bool]]:
        """For each prompt with its random key, the tokens that are sampled and whether they stopped.

        `padding` has the ids of the head that are no tokens, which are never to be sampled.
        """
        common = {"max_tokens": sampling.max_new_tokens, "temperature": sampling.temperature, "top_p": sampling.top_p}
        common |= {"top_k": sampling.top_k or -1, "min_p": 0, "repetition_penalty": 1}  # not the checkpoint's own
        others: dict[str, Any] = {"stop": sampling.stop, "stop_token_ids": stops, "return_token_ids": True}
        others["logit_bias"] = dict.fromkeys(padding[:MOST_BANNED], BAN)
        seeds = [int(stream(*key).integers(2**31)) for _, key in prompts]
        answers = self._complete(
            [{"prompt": ids, "seed": seed, **common, **others} for (ids, _), seed in zip(prompts, seeds, strict=True)]
        )
        if not all(answer.get("token_ids") for answer in answers):
            raise RunError(f"{self.key}.url gave no token_ids. It must be a vLLM server.")
        return [(answer["token_ids"], answer.get("finish_reason") == "stop") for answer in answers]

    def _complete(self, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        endpoint = self._endpoint("/v1/completions")
        with endpoint.asking(partial(self._post, endpoint), bodies, self.settings.concurrency) as answers:
            return [(answer.get("choices") or [{}])[0] for answer in answers()]

    def _post(self, endpoint: Endpoint, body: dict[str, Any]) -> dict[str, Any]:
        try:
            return dict(endpoint.post(body).json())
        except (ValueError, TypeError) as error:
            raise RunError(f"{self.key}.url did not answer with a JSON object. It must be a vLLM server.") from error

    def _endpoint(self, path: str) -> Endpoint:
        address, mark, query = self.url.partition("?")
        url, own = address.rstrip("/").removesuffix("/v1") + path + mark + query, self.settings
        title, url_key = "The teacher's server", f"{self.key}.url"
        return Endpoint("teacher", title, url, own.token_variable, own.timeout, own.retries, pause=1.0, url_key=url_key)


def _prompt_log_probs(row: list[int], answer: dict[str, Any]) -> list[float]:
    entries = answer["prompt_logprobs"][1:]
    return [entry[str(token)]["logprob"] for token, entry in zip(row[1:], entries, strict=True)]
