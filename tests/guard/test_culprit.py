"""A bad step is traced to its row, or to the weights."""

import pytest
import torch
from guarded_runs import trained, weights

import runlore
from runlore.guard import Guard
from runlore.live.monitor import Monitor
from runlore.live.referee import Referee, Trace

from lab import benches
from lab.corrupt import ROW, named_rows, trainer_of
from lab.processes import in_processes


def blamed(guard):
    return [
        finding
        for finding in guard.findings
        if "rows" in finding.evidence and finding.rule != "nan-shown-as-zero-loss"
    ]


@pytest.mark.parametrize("changes", [{}, {"gradient_accumulation_steps": 3}, {"dataloader_num_workers": 1}])
def test_a_corrupt_row_is_named_in_each_epoch(tmp_path, changes):
    trained(trainer_of(tmp_path, guard := Guard("recover"), **changes)).save_state()
    assert [f.evidence for f in guard.findings] == [{"rows": [ROW], "broken_at": "the output of first"}] * 2
    assert any(f"row {ROW} of" in event.why for event in runlore.explain(tmp_path).events)


@pytest.mark.parametrize("mode", ["warn", "stop"])
def test_it_is_named_in_the_other_modes_too(tmp_path, mode):
    trained(trainer_of(tmp_path, guard := Guard(mode)))
    assert [finding.evidence["rows"] for finding in blamed(guard)] == [[ROW]]


def test_it_is_named_after_a_resume_in_mid_epoch(tmp_path):
    checkpoint = benches.interrupted(trainer_of(tmp_path, Guard("recover"), save_strategy="steps"), 81)
    trained(benches.resuming(trainer_of(tmp_path, guard := Guard("recover")), checkpoint))
    assert [finding.evidence["rows"] for finding in blamed(guard)] == [[ROW]]


def test_it_is_named_with_two_processes():
    assert in_processes(2, named_rows)[0] == [[ROW]] * 2


def test_a_spike_is_traced_and_that_changes_nothing(tmp_path):
    trainer = trained(trainer_of(tmp_path, guard := Guard(), "labels", 100))
    assert [ROW] in [finding.evidence["rows"] for finding in blamed(guard) if finding.rule == "loss-spike"]
    assert torch.equal(weights(trainer), weights(trained(trainer_of(tmp_path, None, "labels", 100))))


@pytest.mark.parametrize(
    ("rate", "told"), [(3.0, "no one row is to blame"), (torch.nan, "weights are not finite")]
)
def test_no_row_is_blamed_for_a_bad_update(tmp_path, capsys, rate, told):
    trained(benches.with_jolt(trainer_of(tmp_path, guard := Guard("recover"), value=0), range(70, 71), rate))
    assert not blamed(guard) and told in capsys.readouterr().err


def test_a_hard_row_that_no_rule_minds_is_not_blamed():
    referee = Referee("warn", Monitor())
    for step in range(1, 100):
        if step == 50:
            referee.suspect(step, Trace("It is row 7.", {"rows": [7]}))
        referee.after_step({"step": step, "loss": 3 / step + 0.5 * (step % 3) + 0.5})
    assert not referee.findings and not referee.interventions
