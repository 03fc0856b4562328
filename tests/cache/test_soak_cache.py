import json
import runpy

import pytest
import typer

from hisparse import KVManager
from tests.support import ROOT, SMALL_V4


@pytest.fixture
def soak(tmp_path, capsys):
    def soak():
        (tmp_path / "config.json").write_text(json.dumps(SMALL_V4))
        with pytest.raises(typer.Exit) as end:
            main = runpy.run_path(ROOT / "scripts/soak_cache.py")["main"]
            main(rows=12000, model=str(tmp_path), requests=6, context=4096, reply=40)
        return end.value.exit_code, json.loads(capsys.readouterr().out)

    return soak


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


def test_a_short_soak_meets_every_event_and_no_wrong_row(soak):
    status, figures = soak()
    assert status == figures["wrong_rows"] == 0 and figures["checked_rows"] >= 12000
    events = "finished preemptions drafts mixed_steps spilled_pages promoted_pages resident_hits hits misses"
    assert all(figures[event] > 0 for event in [*events.split(), "steps_with_borrowed_banks"])


def test_the_soak_fails_on_a_wrong_row(soak, broken_fetch):
    status, figures = soak()
    assert status == 1 and figures["wrong_rows"] > 0


def test_the_soak_fails_on_a_leak(soak, monkeypatch):
    monkeypatch.setattr(KVManager, "drop", lambda cache, snapshot: None)
    status, figures = soak()
    assert status == 1 and figures["leaked_pools"] == ["host"]
