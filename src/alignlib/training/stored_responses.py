"""Responses that a model writes once for every training prompt, kept in a file. docs/seqkd.md describes it."""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from alignlib.config.config import Config
from alignlib.core.batch import Batch, Row
from alignlib.core.errors import UserError
from alignlib.core.storage import one_at_a_time
from alignlib.data.cache import cache_folder
from alignlib.data.examples import hash_of
from alignlib.data.files import Malformed
from alignlib.data.limits import Limits
from alignlib.data.messages import said
from alignlib.data.template import Template
from alignlib.distributed.ranks import Ranks
from alignlib.engines.role import Role
from alignlib.models.source import ModelSource
from alignlib.training.plan import Inputs

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
AT_ONCE = 256  # prompts, after which the file is extended

Responses = dict[str, tuple[list[int], bool]]  # by the prompt's hash: the student's tokens, and whether they stopped


def name_of(row: Row) -> str:
    return f"{hash_of(row.prompt):016x}"


@dataclass
class Responder:
    config: Config
    inputs: Inputs
    ranks: Ranks
    source: ModelSource
    template: Template  # the responder's, which is the student's unless their tokens differ

    def responses(self, precision: str, loaded: Callable[[], AbstractContextManager[Role]]) -> Responses:
        """Reads the file, and writes what it lacks while other jobs wait. A crash costs only the last prompts."""
        path, found = Path(), Responses()
        with ExitStack() as held:

            def lock_and_read() -> tuple[Path, Responses]:
                path = self._path(precision)
                held.enter_context(one_at_a_time(path, "data.cache_dir"))
                return path, _read(path)

            path, found = self.ranks.on_main(lock_and_read)
            role = None
            for number, rows in enumerate(self._prompts()):
                if all(name_of(row) in found for row in rows):
                    continue
                role = role or held.enter_context(loaded())
                lines = [line for line in self._respond(role, rows, number) if line["row"] not in found]
                found |= {line["row"]: (line["tokens"], line["stopped"]) for line in lines}
                if self.ranks.is_main:
                    with path.open("a", encoding="utf-8") as file:
                        file.writelines(json.dumps(line) + "\n" for line in lines)
                logger.info(f"{self.source.path} has answered {len(found):,} prompts")
        logger.info(f"The responses of {self.source.path} are in {path}")
        return found

    def _path(self, precision: str) -> Path:
        assert self.config.sampling
        prompts = hashlib.sha256()
        for rows in self._prompts():
            prompts.update("".join(map(name_of, rows)).encode())
        facts = [self.source.fingerprint, precision, self.source.settings.quantization, prompts.hexdigest()]
        facts += [each.encoder.fingerprint + each.source for each in (self.template, self.inputs.template)]
        facts += [ascii([replace(self.config.sampling, cache_tokens=None), self.inputs.limits, self.config.seed])]
        name = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
        return cache_folder(self.config.data) / f"responses-v{FORMAT_VERSION}" / f"{name}.jsonl"

    def _prompts(self) -> Iterator[list[Row]]:
        """The distinct prompts of training."""
        seen: set[str] = set()
        rows = (example.rows[0] for example in self.inputs.data.train.examples())
        distinct = (row for row in rows if name_of(row) not in seen and not seen.add(name_of(row)))  # type: ignore[func-returns-value]
        while chunk := list(itertools.islice(distinct, AT_ONCE)):
            yield chunk

    def _respond(self, role: Role, rows: list[Row], number: int) -> list[dict[str, Any]]:
        student, own = self.inputs.template, self.template
        asked = [self._in_own_tokens(row, role) for row in rows]
        answered = role.sample(Batch(asked, (self.config.seed, "responses", self.source.key, number))).rows
        lines = []
        for row, answer in zip(rows, answered, strict=True):
            text = own.response_text(answer)
            if own is not student:
                answer = self._in_student_tokens(row, text.removeprefix(own.lead), answer.stopped)
            line = {"row": name_of(row), "prompt": row.record.prompt, "response": text}
            lines.append(line | {"stopped": answer.stopped, "tokens": answer.response})
        return lines

    def _in_own_tokens(self, row: Row, role: Role) -> Row:
        try:
            asked = row if self.template is self.inputs.template else Row(self.template.prompt(row.record))
        except Malformed as error:
            raise UserError(f"{row.record.origin}, for the teacher: {error}") from error
        if len(asked) > (room := self.source.context - role.sampling.max_new_tokens):
            logger.warning(
                f"Some prompts are longer than the {room} tokens that the teacher has room for, and are cut."
            )
        return Limits(prompt=room).cut([asked], self.template)[0]

    def _in_student_tokens(self, row: Row, text: str, stopped: bool) -> Row:
        student = self.inputs.template
        made = student.rows(row.record, [said("assistant", text)])
        response = made[-1].response if made else student.encoder.encode(student.end)
        response = response if stopped else response[:-1] or response
        return self.inputs.limits.cut_response(Row(row.prompt, response, stopped))


def _read(path: Path) -> Responses:
    """Also removes a line that a crash has torn."""
    found: Responses = {}
    with path.open("a+b") as file, suppress(ValueError, KeyError):
        file.seek(end := 0)
        try:
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                values = json.loads(line)
                found[values["row"]] = values["tokens"], values["stopped"]
                end += len(line)
        finally:
            file.truncate(end)
    return found
