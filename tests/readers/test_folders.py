import pytest

import runlore

from logs import after, as_text, descent, make_state, noisy


def write(folder, state, weights=False):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "trainer_state.json").write_text(state if isinstance(state, str) else as_text(state))
    if weights:
        (folder / "model.safetensors").touch()


def test_the_fullest_state_is_taken(tmp_path):
    for step in (90, 100):
        write(tmp_path / "run" / f"checkpoint-{step}", make_state(until=step))
    assert runlore.load(tmp_path).last_step == 100
    assert runlore.load(tmp_path / "run" / "checkpoint-90").last_step == 90
    write(tmp_path / "run", make_state(until=50))
    assert runlore.load(tmp_path / "run").last_step == 100
    write(tmp_path / "run", make_state())
    assert runlore.load(tmp_path / "run").last_step == 400


@pytest.mark.parametrize("kept", [0, 900])
def test_a_half_written_checkpoint_gives_way_to_a_whole_one(tmp_path, kept):
    write(tmp_path / "checkpoint-100", make_state(until=100))
    write(tmp_path / "checkpoint-200", as_text(make_state(until=200))[:kept])
    run = runlore.load(tmp_path)
    assert run.last_step == 100
    assert "checkpoint-200" in run.unread[0]


def test_several_runs_are_listed(tmp_path):
    for name in ("a", "b"):
        write(tmp_path / name / "checkpoint-100", make_state(until=100))
    with pytest.raises(runlore.RunloreError, match=r"2 runs: .*a and .*b\. Name one"):
        runlore.load(tmp_path)


def test_missing_things_are_named(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(runlore.RunloreError, match=r"no trainer_state\.json"):
        runlore.load(tmp_path)
    with pytest.raises(runlore.RunloreError, match="no such file"):
        runlore.load(tmp_path / "absent")


@pytest.mark.parametrize(("saved", "expected"), [((100, 150, 300), 150), ((300,), None)])
def test_advice_names_only_a_checkpoint_that_is_there(tmp_path, saved, expected):
    state = make_state(metrics={"loss": after(251, 0.0, noisy(descent))})
    write(tmp_path, state)
    write(tmp_path / "checkpoint-200", make_state(until=200))
    for step in saved:
        write(tmp_path / f"checkpoint-{step}", make_state(until=step), weights=True)
    salvage = runlore.explain(tmp_path).salvage
    assert (salvage.checkpoint, salvage.confirmed) == (expected, expected is not None)
    assert salvage.wasted_share == pytest.approx(150 / 400)
