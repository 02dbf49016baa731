"""The tests of the release's data share one path on a machine, and must harm nothing that they find there."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from release.fixed_folder import MARKER, NotOurs, claimed


@pytest.mark.parametrize("found", ["files", "link", "file", "open folder"])
def test_what_is_not_ours_is_refused_and_left_alone(found, tmp_path):
    theirs = tmp_path / "theirs"
    theirs.mkdir(mode=0o700)
    (theirs / "work.txt").write_text("precious")
    root = {"link": tmp_path / "link", "file": theirs / "work.txt"}.get(found, theirs)
    if found != "files":
        (theirs / MARKER).touch()
    if found == "link":
        root.symlink_to(theirs)
    if found == "open folder":
        theirs.chmod(0o777)
    with pytest.raises(NotOurs, match="Move it away"), claimed(root):
        pass
    assert (theirs / "work.txt").read_text() == "precious"


def test_what_a_killed_test_left_is_cleared_without_following_its_links(tmp_path):
    root, theirs = tmp_path / "root", tmp_path / "theirs"
    for folder in (root, theirs):
        folder.mkdir(mode=0o700)
        (folder / MARKER).touch()
    (root / "link").symlink_to(theirs)
    with claimed(root):
        assert [entry.name for entry in root.iterdir()] == [MARKER]
    assert not root.exists() and (theirs / MARKER).exists()


def test_users_of_the_folder_take_turns(tmp_path):
    def alone(number):
        with claimed(tmp_path / "root") as root:
            (root / str(number)).touch()
            return {entry.name for entry in root.iterdir()} == {MARKER, str(number)}

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(alone, range(200)))
