import gc
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from hisparse.bench.timing import timer
from hisparse.engine.graphs import GraphRunner
from hisparse.offload.launches import RepeatedLaunches


def in_a_step(work, device):
    runner, step = GraphRunner(lambda x, step: work()), SimpleNamespace(is_decode=True, shape=1)
    (run := partial(runner, torch.zeros(1, device=device), step))()
    return run


def repeatedly(work, device):
    (run := partial(RepeatedLaunches(device).run, "key", work))()
    return run


@pytest.mark.gpu
@pytest.mark.parametrize("capture", [in_a_step, repeatedly, timer])
def test_a_capture_survives_the_garbage_of_an_earlier_graph(capture):
    device = torch.device("cuda", 0)
    count, calls = torch.zeros((), device=device), []
    earlier = [repeatedly(torch.ones(1, device=device).neg_, device)]

    def work():
        if torch.cuda.is_current_stream_capturing():
            cycle = [earlier.pop()]
            cycle.append(cycle)
            del cycle
        calls.append([[] for _ in range(10 * gc.get_threshold()[0])])  # Enough to start a collection.
        return count.add_(1)

    capture(work, device)()
    assert count == 2 and len(calls) == 2 and not earlier and gc.isenabled()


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
