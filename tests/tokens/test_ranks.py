"""Token repairs on two gloo ranks, under ZeRO-3 and FSDP2. The cases are in `rank_cases.py`."""

import os
import subprocess
import sys
from pathlib import Path

from tests.tokens.tiny import make_chat_pair


def test_ranks_with_different_data_get_the_one_process_result(tmp_path):
    folders = {tied: tmp_path / f"tied-{tied}" for tied in (True, False)}
    for tied, folder in folders.items():
        for part in make_chat_pair(tied):
            part.save_pretrained(folder)
    launch = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    on_cpu = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            *launch,
            "--local-addr=127.0.0.1",
            "-m",
            "tests.tokens.rank_cases",
            *folders.values(),
        ],
        cwd=Path(__file__).parents[2],
        env={**os.environ, **on_cpu, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    assert len(list(tmp_path.glob("*/*.passed"))) == 2 * 5 * 2
