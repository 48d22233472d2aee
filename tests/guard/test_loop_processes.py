"""A hand-written loop in two processes, whole and sharded."""

import pytest

from lab import loops
from lab.processes import in_processes


@pytest.fixture(scope="module")
def results():
    return in_processes(2, loops.in_one_of_two_processes)


@pytest.mark.parametrize("kind", [f"replicated {1 << 30}", f"sharded {1 << 30}", "sharded 0"])
def test_both_skip_name_the_row_and_roll_back(results, kind):
    guarded, clean, unguarded, rows = results[0][kind]
    assert results[1][kind] == results[0][kind]
    assert guarded < 1.1 * clean < unguarded and rows == [7]
