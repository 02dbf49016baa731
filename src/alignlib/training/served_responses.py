"""Stored responses that servers write, where the run has `teacher.url` or `teacher.choices`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from alignlib.core.batch import Row
from alignlib.data.template import Template
from alignlib.generation.stopping import extra_stop_tokens
from alignlib.training.plan import RunPlan
from alignlib.training.stored_responses import StoredResponses
from alignlib.training.teachers import Teacher, stop_ids_of


class ServedResponses(StoredResponses):
    """The main rank asks each row's teacher. Once the file is complete, the run needs no server."""

    def __init__(self, plan: RunPlan) -> None:
        assert plan.teachers
        self.plan, self.teachers = plan, plan.teachers
        self.source = next(iter(self.teachers.by_value.values())).source
        self._fill(self._checked)

    @contextmanager
    def _checked(self) -> Iterator[None]:
        self.plan.ranks.on_main(self.teachers.check_servers)
        yield

    def _responder(self) -> tuple[list[str], list[Template]]:
        teachers = self.teachers.by_value
        models = [f"{self.teachers.column}={value}: {each.source.fingerprint}" for value, each in teachers.items()]
        return ["served", *models], [each.template for each in teachers.values()]

    def _respond(self, role: Any, rows: list[Row], number: int) -> list[dict[str, Any]]:
        def ask() -> list[dict[str, Any]]:
            own: dict[Teacher, list[Row]] = defaultdict(list)
            for row in rows:
                own[self.teachers.of(row.record)].append(row)
            return [line for teacher, asked in own.items() for line in self._lines_of(teacher, asked)]

        return self.plan.ranks.on_main(ask)

    def _lines_of(self, teacher: Teacher, rows: list[Row]) -> list[dict[str, Any]]:
        config, template = self.plan.config, teacher.template
        assert teacher.server and config.sampling
        stops = stop_ids_of(template).union(
            teacher.source.stop_ids, extra_stop_tokens(config.sampling, template.tokenizer)
        )
        prompts = [self._in_own_tokens(row, template, teacher.source).prompt for row in rows]
        keyed = [
            (prompt, (config.seed, "responses", f"{row.prompt_id:x}"))
            for prompt, row in zip(prompts, rows, strict=True)
        ]
        padding = range(len(template.tokenizer), teacher.source.config.get_text_config().vocab_size)
        answers = teacher.server.responses(keyed, config.sampling, sorted(stops), padding)
        return [
            self._line(row, Row(prompt, tokens, stopped, keeps_end=stopped and tokens[-1] not in stops), template)
            for row, prompt, (tokens, stopped) in zip(rows, prompts, answers, strict=True)
        ]
