"""The rules on real training whose faults were planted, and on its healthy controls."""

import json
from pathlib import Path

import pytest

import runlore

from lab.cases import CONTROLS, FAULTS
from logs import alarms
from replay import replay

LOGS = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("lab_logs/*.json"))}
PLANTED = [
    pytest.param(
        name, marks=[pytest.mark.xfail(reason=case.expected_miss, strict=True)] * bool(case.expected_miss)
    )
    for name, case in FAULTS.items()
    if name in LOGS
]


def test_the_logs_are_there():
    assert len(LOGS.keys() & FAULTS) >= 15 and len(LOGS.keys() & CONTROLS) >= 15


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_named(name):
    assert alarms(runlore.explain(LOGS[name])) & set(FAULTS[name].rules)


@pytest.mark.parametrize("name", [name for name in LOGS if name in CONTROLS])
def test_a_control_is_quiet_afterwards_and_live(name):
    assert not alarms(runlore.explain(LOGS[name]))
    assert not replay(json.loads(LOGS[name].read_bytes()), "recover")


def test_a_checkpoint_of_the_bad_update_itself_is_not_the_one_to_keep():
    assert runlore.explain(LOGS["blow-up"]).salvage.last_good_step == FAULTS["blow-up"].onset - 2
