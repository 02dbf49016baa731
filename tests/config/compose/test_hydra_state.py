"""alignlib inside a program that uses Hydra itself."""

import hydra
import pytest
from support.team_files import write

from alignlib import UserError, compose


def test_composing_leaves_the_programs_own_hydra_as_it_was(tmp_path):
    write(tmp_path / "theirs.yaml", "colour: red")
    with hydra.initialize_config_dir(str(tmp_path), job_name="their_job", version_base="1.2"):
        assert compose(["seed=3"]).seed == 3
        with pytest.raises(UserError, match="cannot be composed"):
            compose(["~no_such_key"])
        theirs = hydra.compose("theirs", return_hydra_config=True)
    assert (theirs.colour, theirs.hydra.job.name, theirs.hydra.runtime.version_base) == ("red", "their_job", "1.2")
