"""Workloads in Mooncake's format, as people save them and as they go wrong."""

import json

import pytest

from hisparse.errors import TraceError
from hisparse.traces import workload
from hisparse.traces.workload import Arrival, load_workload

LATER = {"timestamp": 20.5, "input_length": 1100, "output_length": 7, "hash_ids": [4, 1 << 70, 6], "x": {}}
FIRST = {"timestamp": 0, "input_length": 600, "output_length": 3, "hash_ids": [4], "session": "a\u2028b"}


def line(**changes):
    return json.dumps({key: value for key, value in (FIRST | changes).items() if value is not None})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_requests_come_in_order_of_arrival(tmp_path, encoding, newline):
    text = f"{json.dumps(LATER)}\n\n{json.dumps(FIRST, ensure_ascii=False)}\n \n"
    (tmp_path / "w").write_text(text, encoding, newline=newline)
    assert load_workload(tmp_path / "w") == [
        Arrival(0, 600, 3, [4], "a\u2028b"),
        Arrival(20.5, 1100, 7, [4, 1 << 70, 6]),
    ]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (line()[:-9], "truncated"),
        ("[1]", "Expected `object`"),
        (line() + line(), "trailing"),
        (line(hash_ids=None), "missing required field `hash_ids`"),
        (line(hash_ids=[1, 2, 3]), "600 tokens need 2 hash_ids"),
        (line(hash_ids=["a"]), r"hash_ids\[0\]"),
        (line(input_length=0), "input_length"),
        (line(output_length=1.5), "output_length"),
        (line(timestamp=float("nan")), "malformed"),
        (line()[:-1] + ', "x": ' + "[" * 100_000, ""),
        (line(x="a" * (1 << 20)), "limit of 1,048,576 characters"),
    ],
    ids=range(11),
)
def test_a_bad_line_is_refused_by_its_number(tmp_path, bad, cause):
    (tmp_path / "w").write_text(f"{line()}\n\n{bad}")
    with pytest.raises(TraceError, match=f"w, line 3: .*{cause}"):
        load_workload(tmp_path / "w")


@pytest.mark.parametrize("limit", ["MAX_WORKLOAD_BYTES", "MAX_WORKLOAD_REQUESTS", "MAX_HASH_IDS"])
def test_each_limit_is_enforced(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(workload, limit, 2)
    (tmp_path / "w").write_text(f"{line()}\n" * 3)
    with pytest.raises(TraceError, match="limit of 2 "):
        load_workload(tmp_path / "w")


def test_an_empty_or_missing_file_is_named(tmp_path):
    with pytest.raises(TraceError, match="w: No such file"):
        load_workload(tmp_path / "w")
    (tmp_path / "w").write_text("\n")
    with pytest.raises(TraceError, match="w: it holds no request"):
        load_workload(tmp_path / "w")
