"""The sweeper of alignlib's grids. Like the launcher beside it, it imports nothing from alignlib."""

from collections.abc import Sequence

from hydra._internal.core_plugins import basic_sweeper


class GridSweeper(basic_sweeper.BasicSweeper):
    """Hydra's basic sweeper, without its pass over every job before the first one starts."""

    def validate_batch_is_legal(self, batch: Sequence[Sequence[str]]) -> None:
        """Hydra's config holds only the swept keys, so composing it proves nothing. alignlib checks the real ones."""
