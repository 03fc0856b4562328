"""The manual's examples run, its links lead somewhere, and it names all that is public."""

import re

import prometheus_client
import pytest
import torch

import hisparse
import hisparse_transformers
from tests.support import ROOT, TINY_MODEL, random_tokens, write_model

PAGES = [ROOT / "README.md", ROOT / "connectors/README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_examples(page, **names):
    """In order and in one namespace, which is returned."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(compile(example, page, "exec"), names)
    return names


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def toy(folder, tmp_path, monkeypatch):
    (tmp_path / "toy").symlink_to(folder)
    monkeypatch.chdir(tmp_path)


def test_the_example_of_the_cache_sees_a_row_for_every_four_tokens():
    slots = run_examples("api.md")["slots"]
    assert (slots >= 0).sum(1).tolist() == [(position + 1) // 4 for position in range(64)]


def test_the_examples_of_the_engine_hand_a_request_over(toy):
    found = run_examples("engine.md")
    assert found["urgent"].finish_reason and found["result"].finish_reason
    assert (found["result"].cached_tokens, found["result"].transfer_error) == (len("Hello"), None)


def test_the_example_of_metrics_fills_a_registry(toy):
    registry = prometheus_client.CollectorRegistry()
    with hisparse.Engine("toy") as engine:
        run_examples("metrics.md", engine=engine, registry=registry)
        engine.generate([[5, 6, 7]], hisparse.Sampling(max_tokens=1))
        assert registry.get_sample_value("hisparse_prefill_tokens_total") == 3


@pytest.mark.long
def test_the_example_of_transformers_fetches_rows(tmp_path):
    folder, input_ids = (
        write_model(tmp_path / "model", False, **TINY_MODEL),
        torch.tensor([random_tokens(300)]),
    )
    found = run_examples(
        "transformers.md", folder=folder, input_ids=input_ids, mask=torch.ones_like(input_ids)
    )
    assert found["tokens"].shape[1] > 300 and found["offload"].reads.misses


def test_the_page_of_the_api_has_every_public_name():
    code = " ".join(re.findall(r"`[^`]+`|## \w+", prose(ROOT / "docs/api.md")))
    assert {*hisparse.__all__, *hisparse_transformers.__all__} - set(re.findall(r"\w+", code)) == set()


def test_links_lead_to_a_file_and_a_heading():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert links and broken == []
