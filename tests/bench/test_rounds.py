"""The sides of a replay take turns."""

from itertools import groupby

import pytest

from hisparse import HisparseError
from hisparse.bench.vllm import rounds

SIDE = """
import sys, time
from pathlib import Path
from hisparse.bench.vllm import rounds

_, diary, result, name, steps = sys.argv
time.perf_counter = lambda: len(Path(diary).read_text())  # Each step of any side takes a second.
if steps == "fails":
    raise SystemExit("OSError: no room")
clock = rounds.Clock(lambda: print(name, "settles"))
clock.wait_for_turn()
start = clock.now()
for _ in range(int(steps)):
    clock.wait_for_turn()
    with open(diary, "a") as file:
        file.write(name)
Path(result).write_text(str(clock.now() - start))
"""
FLAGS = {"first": ["a", "3"], "second": ["b", "fails"], "third": ["c", "7"]}


@pytest.fixture
def diary(tmp_path, monkeypatch):
    (tmp_path / "side.py").write_text(SIDE)
    (tmp_path / "diary").write_text("")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "diary"


def test_a_side_that_is_needed_and_fails_stops_all_before_their_first_step(diary, tmp_path):
    with pytest.raises(HisparseError, match="second failed: OSError: no room"):
        rounds.run(["side", str(diary)], FLAGS, float, tmp_path / "log")
    assert diary.read_text() == "" and "no room" in (tmp_path / "log").read_text()
    assert not [*tmp_path.glob("log.*")]


def test_files_beside_the_log_are_left_alone(diary, tmp_path):
    (older := tmp_path / "log.1").write_text("an earlier run")
    rounds.run(["side", str(diary)], {"first": ["a", "1"]}, float, tmp_path / "log")
    assert older.read_text() == "an earlier run" and [*tmp_path.glob("log.*")] == [older]


def test_one_runs_at_a_time_on_a_clock_of_its_own(diary, tmp_path):
    first, second, third = rounds.run(["side", str(diary)], FLAGS, float, tmp_path / "log", "second").values()
    assert ["".join(run) for _, run in groupby(diary.read_text())] == ["aa", "cc", "a", "ccccc"]
    assert (first, third) == (3, 7)
    assert isinstance(second, HisparseError) and "second failed: OSError: no room" in str(second)
    assert (tmp_path / "log").read_text() == "a settles\n" * 2 + "OSError: no room\n" + "c settles\n" * 4
