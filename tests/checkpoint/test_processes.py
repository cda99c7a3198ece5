import sys
from pathlib import Path

import pytest

from tests.support import run_python

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, rlimits and /proc")


def test_a_killed_writer_or_a_full_disk_leaves_one_whole_version(llama, tmp_path):
    assert "one whole version" in run_python(HERE / "killed_writer.py", llama, tmp_path)


def test_threads_forks_and_dead_ranks(llama, tmp_path):
    assert "done" in run_python(HERE / "forked.py", llama, tmp_path, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("job", ["hostile_files", "larger_than_memory", "loading_is_bounded"])
def test_within_a_cap(job, llama, tmp_path):
    assert "done" in run_python(HERE / "capped.py", job, llama, tmp_path, CUDA_VISIBLE_DEVICES="")
