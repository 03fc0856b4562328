import gc

import pytest
import torch

from hisparse.offload.launches import RepeatedLaunches


@pytest.mark.gpu
def test_work_runs_once_for_each_call_though_a_capture_finds_no_memory():
    device = torch.device("cuda", 0)
    repeated, count, collecting = RepeatedLaunches(device), torch.zeros((), device=device), []

    def work():
        count.add_(1)
        collecting.append(gc.isenabled())
        if len(collecting) == 2:
            torch.empty(1 << 40, device=device)

    for _ in range(4):
        repeated.run("key", work)
    assert count == 4 and collecting == [True, False, True, False] and gc.isenabled()
