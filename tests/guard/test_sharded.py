"""`recover` in a Trainer whose weights or optimiser are sharded over two processes."""

from functools import partial
from importlib.util import find_spec

import pytest
import transformers

from lab.processes import in_processes
from lab.sharded import runs_of


@pytest.mark.parametrize("engine", ["fsdp2", "zero 2", "zero 3"])
def test_a_healthy_run_is_unchanged_and_a_faulty_one_recovers(engine):
    if engine.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed; .ci/run runs this with it")
    if engine == "fsdp2" and transformers.__version__.startswith("4."):
        pytest.skip("the way to turn FSDP on without a GPU is for transformers 5")
    first, second = in_processes(2, partial(runs_of, engine))
    bare, healthy, faulty = first
    assert bare["is_sharded"] and healthy == bare
    assert faulty["actions"] == ["skip", "rollback"] and not faulty["left"]
    assert faulty["loss"] < 1.1 * bare["loss"] and second[2]["loss"] == faulty["loss"]
