import pytest

from tests.distributed import machine_cases
from tests.distributed.harness import ENDED, check, launch_machines
from tests.distributed.machine_cases import CASES, KILLED, RESTARTED

pytestmark = pytest.mark.scripts


def test_two_machines_that_share_no_disk_and_a_restart_after_one_is_killed(tmp_path):
    folder = machine_cases.prepare(tmp_path)
    first = launch_machines(machine_cases.__file__, folder, "|".join([*CASES, KILLED.__name__]))
    for case in CASES:
        check(first, case)
    assert ENDED in first[KILLED.__name__]
    check(launch_machines(machine_cases.__file__, folder, RESTARTED.__name__), RESTARTED.__name__)
