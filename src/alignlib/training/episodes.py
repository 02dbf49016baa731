"""What a run's plan settles about its episodes, with no weights, no instance of an environment and no server."""

import itertools
from dataclasses import dataclass

from alignlib.core.batch import Record
from alignlib.core.errors import Problem, UserError
from alignlib.data.files import Malformed
from alignlib.data.loading import Data
from alignlib.data.stored import StoredRows
from alignlib.data.template import Template
from alignlib.environments.catalogue import Catalogue
from alignlib.environments.replies import ReplyReader
from alignlib.environments.settings import EnvironmentSettings
from alignlib.environments.transcript import Transcript

TRIED_PROMPTS = 16


@dataclass(frozen=True)
class EpisodePlan:
    """The environments of a job that plays episodes, checked against its template and its data."""

    catalogue: Catalogue
    reader: ReplyReader

    @classmethod
    def of(
        cls, settings: EnvironmentSettings, template: Template, data: Data, context: int, ranks: int
    ) -> "EpisodePlan":
        if template.encoder_decoder:
            raise Problem("environment", "An encoder-decoder cannot play episodes. Use a decoder-only model.")
        if settings.concurrency and settings.concurrency < ranks:
            raise Problem(
                "environment.concurrency",
                f"environment.concurrency must give each of {ranks} ranks an episode. Raise it.",
            )
        plan = cls(Catalogue(settings), ReplyReader(template))
        some = data.train.spare(TRIED_PROMPTS, ("some",))
        examples = itertools.chain(data.train.examples() if isinstance(data.train, StoredRows) else some, data.held_out)
        plan.catalogue.check_data(data.columns, (example.rows[0].record for example in examples))
        if any(choice.known_tools() for choice in plan.catalogue.choices.values()):
            plan.reader.check_reads_calls()
        shortest = min(len(plan.opening(each.rows[0].record)) for each in some)
        if shortest >= context:
            raise Problem(
                "environment.max_context",
                f"With its tools, even a short prompt has {shortest:,} tokens, and an episode may have {context:,}. "
                "Raise environment.max_context or data.max_length, or offer fewer tools.",
            )
        return plan

    def opening(self, record: Record) -> list[int]:
        """A row's first prompt, with the tools that are known before its environment has been reset."""
        try:
            return Transcript(self.reader.template, record, self.catalogue.for_row(record).known_tools()).prefix()
        except Malformed as error:
            raise UserError(f"{record.origin}, with the environment's tools: {error}") from error
