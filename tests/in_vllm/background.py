"""Sends every resume to the background, and has the copies there run as soon or as late as they may."""

import contextlib
from unittest import mock

from vllm.distributed.kv_transfer import get_kv_transfer_group

from hisparse.offload.guest import copies
from tests.late import LateLane


@contextlib.contextmanager
def in_background(run, late):
    """Yields the orders of every step. Without `late`, a GPU has its real stream and a CPU copies at once."""
    own, lane, orders = get_kv_transfer_group()._copies, LateLane(), []
    start = own.start
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(run.history.conversations, "background_bytes", 0))
        stack.enter_context(mock.patch.object(own, "start", lambda step: (orders.append(step), start(step))))
        if late:
            stack.enter_context(mock.patch.object(own, "_lane", lane))
            stack.enter_context(mock.patch.object(copies, "copy", lane.copy))
        yield orders


def resume_beside_a_decode(run, name, prompt, tokens, late):
    """The turn sits a step out, in which another request decodes."""
    run.add("tiny")
    run.until_decoding("tiny")
    with in_background(run, late) as orders:
        run.add_prompt(name, prompt, tokens)
        run.drain()
    (step,) = [step for step in orders if step.resumed]
    assert len(step.resumed) == len(step.members) == 1 and step.members.keys() != {*step.resumed}
    assert step.background_restores and not step.restores
