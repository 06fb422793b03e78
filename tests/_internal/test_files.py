import errno
import stat

import pytest

from kerasmp._internal import files


def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path):
    (path := tmp_path / "real.csv").write_text("old")
    path.chmod(0o604)
    (link := tmp_path / "link.csv").symlink_to(path)
    with files.replacing(link) as draft:
        draft.write_text("new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o604)
    assert link.is_symlink()


@pytest.mark.parametrize(
    "error",
    [
        lambda draft: OSError(errno.ENOSPC, "No space left on device", str(draft)),
        lambda draft: OSError(f"Unable to create {draft}"),
        lambda draft: ValueError(f"{draft} is odd"),
    ],
)
def test_an_error_names_the_users_path_and_leaves_the_file(error, tmp_path):
    (path := tmp_path / "out.csv").write_text("old")
    with pytest.raises((OSError, ValueError)) as caught, files.replacing(path) as draft:
        draft.write_text("half")
        raise error(draft)
    assert str(path) in str(caught.value)
    assert ".kerasmp-" not in str(caught.value)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("out.csv", "old")]


def test_a_folder_that_cannot_be_written_is_reported_under_the_users_path():
    with pytest.raises(OSError, match=r"^Cannot write /proc/out\.csv: [^/]*$"):  # noqa: SIM117
        with files.replacing("/proc/out.csv"):
            pass
