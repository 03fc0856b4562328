import json

import pytest
import typer

from scripts import soak_cluster


@pytest.mark.long
def test_a_short_soak_passes(capsys):
    with pytest.raises(typer.Exit) as ended:
        soak_cluster.main(seconds=40)
    figures = json.loads(capsys.readouterr().out)
    assert (ended.value.exit_code, figures["failures"]) == (0, [])
    assert figures["checked_tokens"] >= figures["outcomes"]["right"] * soak_cluster.REPLY > 0


def test_the_judge_notices_each_fault():
    figures = {"held": {"a": {}}, "exit_status": {"a": 0}, "outcomes": {"right": 1}, "faults": {"frozen": 1}}
    assert soak_cluster.judge(figures, {"a": "Serving"}) == []
    figures |= {"held": {"a": {"host pool": 64}}, "exit_status": {"a": -6}, "outcomes": {"refused": 9}}
    causes = ["still holds {'host pool': 64}", "with -6", "has an error: Traceback", "too short"]
    failures = soak_cluster.judge(figures, {"a": "Serving\nTraceback"})
    assert all(cause in failure for cause, failure in zip(causes, failures, strict=True))
