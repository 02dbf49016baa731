"""Responses that a model writes once for every training prompt, kept in a file. docs/seqkd.md describes it."""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from alignlib.core.batch import Batch, Row
from alignlib.core.errors import UserError
from alignlib.data.files import Malformed
from alignlib.data.limits import Limits
from alignlib.data.messages import Unusable
from alignlib.data.template import Template
from alignlib.engines.role import Role
from alignlib.models.source import ModelSource
from alignlib.store.lines import named
from alignlib.training.stored_outputs import StoredOutputs

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
AT_ONCE = 256  # prompts, after which the file is extended

Responses = dict[str, tuple[list[int], bool]]  # by the prompt's id: the student's tokens, and whether they stopped


class _Line(BaseModel):
    row: str
    tokens: list[int]
    stopped: bool


class StoredResponses(StoredOutputs[Responses]):
    """One model's response to each distinct prompt. The file grows as they come, so a crash costs only the last."""

    key = "data.cache_dir"

    def answered(self, prompt: Row) -> Row:
        """The prompt with its stored response, in the student's tokens."""
        tokens, stopped = self.content[_name(prompt)]
        return Row(prompt.prompt, tokens, stopped, prompt.record)

    @property
    def _template(self) -> Template:
        """The responder's template, which is the student's own object unless their tokens differ."""
        return self.plan.teacher_template if self.source.key == "teacher" else self.plan.template

    def _locate(self) -> Path:
        config = self.plan.config
        assert config.sampling
        prompts = hashlib.sha256()
        for rows in self._prompts():
            prompts.update("".join(map(_name, rows)).encode())
        models, templates = self._responder()
        facts = [*models, prompts.hexdigest()]
        facts += [each.encoder.fingerprint + each.identity for each in (*templates, self.plan.template)]
        facts += [ascii([replace(config.sampling, cache_tokens=None), self.plan.limits, config.seed])]
        facts += ["vllm"] if self.plan.served else []  # whose random numbers are its own
        return self._in_cache(f"responses-v{FORMAT_VERSION}", facts, ".jsonl")

    def _responder(self) -> tuple[list[str], list[Template]]:
        """What identifies the model that responds, and its template."""
        return [self.source.fingerprint, self.precision, self.source.settings.quantization], [self._template]

    def _needs_lock(self, path: Path) -> bool:
        return True  # a file that exists may still be growing

    def _read(self, path: Path) -> Responses:
        """Reads the lines that can be read, and removes a last one that a crash has torn."""
        found: Responses = {}
        damaged = []
        with path.open("a+b") as file:
            file.seek(end := 0)
            for number, line in enumerate(itertools.takewhile(lambda line: line.endswith(b"\n"), file), 1):
                end += len(line)
                try:
                    stored = _Line.model_validate_json(line)
                    found[stored.row] = stored.tokens, stored.stopped
                except ValidationError:
                    damaged.append(number)
            file.truncate(end)
        if damaged:
            logger.warning(f"{path}, {named(damaged)}: cannot be read. Responses that are missing are sampled again.")
        return found

    def _is_complete(self) -> bool:
        return all(map(self._has_all, self._prompts()))

    def _has_all(self, rows: list[Row]) -> bool:
        return all(_name(row) in self.content for row in rows)

    def _compute(self, role: Role) -> None:
        for number, rows in enumerate(self._prompts()):
            if self._has_all(rows):
                continue
            lines = [line for line in self._respond(role, rows, number) if line["row"] not in self.content]
            self.content |= {line["row"]: (line["tokens"], line["stopped"]) for line in lines}
            if self.plan.ranks.is_main:
                with self.path.open("a", encoding="utf-8") as file:
                    file.writelines(json.dumps(line) + "\n" for line in lines)
            logger.info(f"{self.source.path} has answered {len(self.content):,} prompts")

    def _prompts(self) -> Iterator[list[Row]]:
        """The distinct prompts of training, in chunks."""
        seen: set[int] = set()
        chunk: list[Row] = []
        for example in self.plan.data.train.examples():
            row = example.rows[0]
            if row.prompt_id not in seen:
                seen.add(row.prompt_id)
                chunk.append(row)
            if len(chunk) == AT_ONCE:
                yield chunk
                chunk = []
        if chunk:
            yield chunk

    def _respond(self, role: Role, rows: list[Row], number: int) -> list[dict[str, Any]]:
        """The file's lines for the chunk of prompts with this number."""
        own, key = self._template, (self.plan.config.seed, "responses", self.source.key, number)
        answers = role.sample(Batch([self._in_own_tokens(row, own, self.source) for row in rows], key)).rows
        return [self._line(row, answer, own) for row, answer in zip(rows, answers, strict=True)]

    def _line(self, row: Row, answer: Row, own: Template) -> dict[str, Any]:
        text = own.response_text(answer, markers=False)
        if own is not self.plan.template:
            answer = self._in_student_tokens(row, own.reply_content(row.record, text), answer.stopped)
        line = {"row": _name(row), "prompt": own.shown_prompt(row.record), "response": text}
        return line | {"stopped": answer.stopped, "tokens": answer.response}

    def _in_own_tokens(self, row: Row, own: Template, source: ModelSource) -> Row:
        assert self.plan.config.sampling
        room = source.context - self.plan.config.sampling.max_new_tokens
        try:
            asked = row if own is self.plan.template else Row(own.prompt(row.record), record=row.record)
            if len(asked) > room:
                logger.warning(
                    f"Some prompts are longer than the {room} tokens that the teacher has room for, and are cut."
                )
            return Limits(prompt=room).cut([asked], own, getattr(source.config, "image_token_id", None))[0]
        except Malformed as error:
            raise UserError(f"{row.record.origin}, for the teacher: {error}") from error
        except Unusable as error:
            raise UserError(f"{row.record.origin}: the teacher has no room for this row's images.") from error

    def _in_student_tokens(self, row: Row, text: str, stopped: bool) -> Row:
        response = self.plan.template.response(row.record, text)
        if not stopped and len(response) > 1:
            response = response[:-1]  # a response that was cut off must not teach the student to stop there
        return self.plan.limits.cut_response(Row(row.prompt, response, stopped))


def _name(row: Row) -> str:
    return f"{row.prompt_id:016x}"
