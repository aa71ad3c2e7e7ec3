import os
import subprocess
import sys
from pathlib import Path

import pytest

from moekit import _core

# With these, and stores that are files, nothing listens beyond the loopback interface.
LOCAL = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def test_one_to_four_ranks_of_torchrun_match_one_process(tmp_path):
    launch = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    launch += ["--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/rendezvous"]
    result = subprocess.run(
        [sys.executable, *launch, "--nproc-per-node=4", Path(__file__).with_name("on_ranks.py")],
        cwd=tmp_path,
        env=os.environ | LOCAL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("matched") == 4


def test_ctrl_c_during_an_exchange_stays_a_keyboard_interrupt():
    class Interrupted:
        rank, ranks, takes_cuda = 0, 2, False

        def all_to_all(self, *_):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        _core.Ranks(Interrupted()).collect("waiting", "")
