"""Replacing a file changes its content and nothing else."""

import os
import stat

import pytest

from runlore.files import replacing, write_text


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def output(tmp_path):
    path = tmp_path / "run.html"
    path.write_text("old")
    return path


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755, 0o444])
def test_the_mode_is_kept_and_the_draft_is_private(output, mode):
    output.chmod(mode)
    with replacing(output) as draft:
        draft.write_text("new")
        assert mode_of(draft) == 0o600
    assert (output.read_text(), mode_of(output)) == ("new", mode)


def test_a_new_file_has_the_usual_mode(output):
    write_text(output.with_name("other"), "new")
    assert mode_of(output.with_name("other")) == mode_of(output)


@pytest.mark.parametrize("dangling", [False, True])
def test_a_link_stays_and_its_target_is_replaced(output, dangling):
    link = output.parent / "site" / "latest.html"
    link.parent.mkdir()
    link.symlink_to("../run.html")
    if dangling:
        output.unlink()
    write_text(link, "new")
    assert link.is_symlink() and output.read_text() == "new"


def test_a_failed_write_leaves_the_file_as_it_was(output):
    with pytest.raises(ZeroDivisionError), replacing(output) as draft:
        draft.write_text(str(1 / 0))
    assert output.read_text() == "old" and list(output.parent.iterdir()) == [output]


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text(pipe, "new")
        assert reader.read() == "new" and pipe.is_fifo()
