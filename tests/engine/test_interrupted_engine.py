"""After an exception at any line of the engine, it is right or says that it has failed.

The oracle is the same work, uninterrupted. tests/faults does the same to the cache under it.
"""

import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from hisparse import Engine, EngineSettings, RequestError, TransferSettings
from hisparse.engine.source import ModelSource
from tests.engines import EXACT, assert_settled, finish, prefill, tokens, without_layers
from tests.support import ROOT, random_tokens, wait_until

WATCHED = (str(ROOT / "hisparse/engine"), str(ROOT / "hisparse/offload/prefixes.py"))
PROMPT = random_tokens(258)
DRAWN = {"temperature": 0.1, "seed": 1, "logprobs": 1, "frequency_penalty": 0.1, "min_tokens": 1}


class Interrupter:
    """Raises at one visit of one line. Without a `target` it only counts the visits."""

    def __init__(self, target=None, kind=KeyboardInterrupt):
        self.visits, self.raised, self._target, self._kind = Counter(), False, target, kind

    def __call__(self, call, *arguments, **options):
        """The call's result. If it is interrupted and the engine has not failed, it is made again."""
        earlier = sys.gettrace()
        try:
            sys.settrace(None if self.raised else self._enter)
            return call(*arguments, **options)
        except self._kind:
            if call.__self__.failure:
                raise Failed from None
        finally:
            sys.settrace(earlier)
        return call(*arguments, **options)

    def _enter(self, frame, *_):
        return self._trace if frame.f_code.co_filename.startswith(WATCHED) else None

    def _trace(self, frame, event, _):
        if event == "line":
            self.visits[line := (frame.f_code.co_filename, frame.f_lineno)] += 1
            if (line, self.visits[line]) == self._target:
                self.raised = True
                raise self._kind
        return self._trace


class Failed(Exception):
    pass


def run_out(engine, call):
    wait_until(lambda: call(engine.step) is None or not engine.unfinished)


def busy_life(engine, call, peer):
    """Chunks, a shared prefix, a preemption, an abort, and every way of sampling."""
    results = [call(engine.submit, PROMPT, tokens(3, **DRAWN)), call(engine.submit, PROMPT, tokens(2))]
    call(engine.step), call(engine.step)
    results += [call(engine.submit, [5, 6], tokens(1), 1)]
    dropped = call(engine.submit, [7], tokens(1))
    call(engine.abort, dropped.id)
    run_out(engine, call)
    return results


def exporting_life(engine, call, peer):
    result = call(engine.submit, PROMPT[:5], tokens(3), export=True)
    run_out(engine, call)
    for ticket in list(engine._exports._leased):  # A repeated submit may have made a second.
        call(engine.revoke, ticket)
    wait_until(lambda: call(engine.step) is None or not engine._exports.hold_memory)
    return [result]


def importing_life(engine, call, peer):
    for stale in list(peer._exports._leased):  # An engine that has failed leaves its tickets unclaimed.
        peer.revoke(stale)
    results = [call(engine.submit, PROMPT, tokens(2), ticket=prefill(peer, PROMPT, tokens(2))) for _ in "ab"]
    call(engine.abort, results.pop().id)
    run_out(engine, call)
    return results


@pytest.fixture
def fresh(folder, monkeypatch):
    """Makes engines that share their weights."""
    source = ModelSource.open(folder)
    model = source.load(torch.float32, torch.device("cpu"), 1024)
    monkeypatch.setattr(ModelSource, "load", lambda *_: model)
    monkeypatch.setattr("hisparse.engine.engine.model_identity", lambda *_: {})
    transfer = TransferSettings(chunk_bytes=1 << 16, path="staged")
    sizes = {"max_requests": 2, "max_batch_tokens": 256, "host_bytes": 1 << 20, "gpu_bytes": 1 << 22}
    settings = EngineSettings(**EXACT, **sizes, offload="always", device="cpu", transfer=transfer)

    @contextmanager
    def fresh(real_model):
        with Engine(source, settings) as engine:
            yield engine if real_model else without_layers(engine)

    return fresh


def outcome(results):
    return [(r.token_ids, r.finish_reason, len(r.logprobs or ())) for r in results]


@pytest.mark.parametrize(
    ("life", "kind", "real_model", "stride"),
    [
        (busy_life, KeyboardInterrupt, False, 5),
        pytest.param(busy_life, KeyboardInterrupt, False, 1, marks=pytest.mark.long),
        pytest.param(busy_life, KeyboardInterrupt, True, 7, marks=pytest.mark.long),
        pytest.param(busy_life, torch.OutOfMemoryError, False, 1, marks=pytest.mark.long),
        pytest.param(exporting_life, KeyboardInterrupt, False, 1, marks=pytest.mark.long),
        pytest.param(importing_life, KeyboardInterrupt, False, 1, marks=pytest.mark.long),
    ],
)
def test_an_exception_at_any_line_leaves_the_engine_right_or_failed(fresh, life, kind, real_model, stride):
    with fresh(real_model) as peer:
        with fresh(real_model) as engine:
            expected = outcome(life(engine, survey := Interrupter(), peer))
        ends = Counter()
        for line, visits in list(survey.visits.items())[::stride]:
            for visit in {1, visits} if real_model else {(visits + 1) // 2}:
                with fresh(real_model) as engine:
                    try:
                        found = outcome(life(engine, call := Interrupter((line, visit), kind), peer))
                    except Failed:
                        assert_refuses_work(engine)
                        ends["failed"] += 1
                        continue
                    assert found == expected and not engine.failure, line
                    finish(engine), assert_settled(engine)
                    ends["right"] += call.raised
    assert min(ends["failed"], ends["right"]) > 50 / stride


def assert_refuses_work(engine):
    for call in (engine.step, lambda: engine.submit([5])):
        with pytest.raises(RequestError, match="make a new one"):
            call()
    for request in range(8):
        engine.abort(request)
    assert not engine.unfinished and engine.failure
