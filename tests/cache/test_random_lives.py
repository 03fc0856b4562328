"""Random lives of requests in a cache that is too small for them, against a dictionary."""

from collections import Counter
from contextlib import closing

import pytest
import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from hisparse.transport.mover import NixlMover
from tests.machine import CacheMachine
from tests.support import SMALL_GLM, small_layout

V4, GLM = small_layout(kv_format="fp8"), small_layout(SMALL_GLM)
MODES = [
    (GLM, "auto", "local"),
    (V4, "auto", "local"),
    (GLM, "auto", "nixl"),
    (V4, "always", "nixl"),
    (GLM, "always", "local"),
    (V4, "never", "local"),
]
EVENTS = {"hits", "misses", "spills", "promotions", "rollbacks", "refusals", "resumptions", "evictions"}
EVENTS |= {"growths", "shared prefixes", "imports", "imports with lent pages", "aborted imports"}
EVENTS |= {"spill area taken from pages", "spill area given to pages", "borrowed banks"}
# Shrinking a failure takes minutes. Add Phase.shrink to get a shorter story.
SETTINGS = settings(
    max_examples=3,
    stateful_step_count=60,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


def explore(story, layout, offload, transport):
    seen, options = Counter(), {"offload": offload, "spill_transport": transport}
    with closing(NixlMover(torch.device("cpu"))) as mover:
        machine = seed(story)(lambda: CacheMachine(layout, options, mover, seen, story))
        run_state_machine_as_test(machine, settings=SETTINGS)
    return seen


@pytest.mark.long_except("v4")
@pytest.mark.parametrize("story", [1, 2], ids=["v4", "glm by nixl"])
def test_every_row_is_right_every_page_is_owned_and_nothing_leaks(story):
    assert {"misses", "spills", "rollbacks"} <= set(explore(story, *MODES[story]))


@pytest.mark.long
def test_the_same_holds_in_every_mode_and_through_every_event():
    seen = sum((explore(story, *mode) for story, mode in enumerate(MODES)), Counter())
    assert set(seen) == EVENTS, "the run was too short to prove much"
