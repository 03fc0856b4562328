import json

import pytest
import typer

from scripts import soak_server


@pytest.mark.long
def test_a_short_soak_passes_and_its_judge_notices_each_fault(capsys):
    with pytest.raises(typer.Exit) as ended:
        soak_server.main(requests=30)
    figures = json.loads(capsys.readouterr().out)
    assert (ended.value.exit_code, figures["failures"]) == (0, [])
    assert figures["finished"] >= figures["habits"]["stays"] > 0 and figures["left_mid_stream"] > 0
    assert figures["server"]["cache_misses"] > 0

    wrong = soak_server.Visit("leaves_midway", {}, [1, 2, 3], None, 2, received=[1, 9])
    figures |= {"leaked": {"lines": 1}, "rss_mib_by_quarter": [400, 400, 450, 500], "exit_status": -9}
    figures["abandoned_stream"] = {"asked": 700, "generated": 700}
    failures = soak_server.judge([wrong], figures, "Traceback")
    causes = ["got [1, 9]", "leaked 1 lines", "700 of its 700", "grew", "status -9", "logged an error"]
    assert all(cause in failure for cause, failure in zip(causes, failures, strict=True))
