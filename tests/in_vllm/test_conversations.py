"""Conversations that leave the GPU whole, and resume from the host pool."""

import contextlib
from collections import Counter
from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.in_vllm.background import in_background, resume_beside_a_decode
from tests.in_vllm.engines import FAR, HOST_PAGE_GIB, ON_GPU, PROMPTS, cpu_only
from tests.in_vllm.offloaded import OneEngine
from tests.in_vllm.tagged import PAGE, Tagged
from tests.support import random_tokens


@pytest.fixture
def tagged(run):
    with Tagged(run).in_place() as model:
        yield model


MISHAPS = ("abort", "preempt", "evict")
TURN = st.tuples(
    st.just("turn"),
    st.integers(0, 30),  # Which earlier text it continues,
    st.sampled_from([0, 0, 0, 3, 300, 1000]),  # less so many tokens,
    st.sampled_from([1, 5, 250, 256, 700, 1500]),  # with so many new ones,
    st.sampled_from([1, 2, 9]),  # and a reply so long.
    st.sampled_from([None, None, None, *MISHAPS]),  # What meets it a step after it has lost its blocks.
)
EVENT = st.tuples(st.sampled_from(["steps", "steps", "crowd", "abort", "preempt"]), st.integers(1, 6))
EVENTS = st.lists(TURN | EVENT, min_size=25, max_size=50)
TIMINGS = ["in line", "soon", "late"]


def crowd(run):
    with run.crowded() as blocks, torch.inference_mode():
        run.rows.pool[[block.block_id for block in blocks], :4] = 0
        run.step()


def befall(run, event, request):
    if event == "abort":
        run.abort(*request)
    elif event == "preempt":
        run.preempt_last()
    elif event == "evict":
        run.history.conversations.forget_all()


@contextlib.contextmanager
def parked_turn(run, late, first_chunk=None):
    """The turn "edge" waits for the blocks of "long" while "tiny" decodes. Yields every step's orders."""
    run.add("long")
    run.empty_the_gpu()
    run.add("tiny")
    run.until_decoding("tiny")
    with in_background(run, late) as orders:
        if first_chunk:
            run.limit(first_chunk)
        run.add("edge")
        run.step()
        assert run.history.parked
        yield orders


def converse(begin, events, timing):
    """The tagged model checks what each request starts from. Returns the mishaps that met a resume."""
    met = Counter()
    with begin() as run, contextlib.ExitStack() as stack:
        if timing != "in line":
            stack.enter_context(in_background(run, timing == "late"))
        model = stack.enter_context(Tagged(run).in_place())
        texts = [(random_tokens(PAGE - 4, salt), str(salt)) for salt in range(2)]
        for number, (event, which, *sizes) in enumerate(events):
            if event == "turn":
                (text, salt), (cut, new, reply, mishap) = texts[-1 - which % len(texts)], sizes
                prompt = text[: min(max(len(text) - cut, 1), 2000)] + random_tokens(new, number)
                model.add(f"t{number}", prompt, reply, salt)
                texts.append((model.texts[f"t{number}"], salt))
                if mishap:
                    crowd(run)
                    before = run.history.conversations.resumes
                    run.step()
                    met[mishap] += run.history.conversations.resumes > before
                    befall(run, mishap, [f"t{number}"])
            elif event == "crowd":
                crowd(run)
            else:
                befall(run, event, [*model.texts][-which:][:1])
            for _ in range(which if event == "steps" else 0):
                run.step()
        run.assert_nothing_held()
        assert run.llm.reset_prefix_cache() and not run.scheduler.connector.listed_requests()[1]["unfinished"]
        assert run.history.ledger.host.free_pages == run.history.plan.host_pages
        assert not run.history.ledger.host.references.any() and not run.history.parked
    return met


def search(begin, timing, examples):
    met = Counter()

    @given(EVENTS)
    @settings(max_examples=examples, deadline=None, derandomize=True, suppress_health_check=[*HealthCheck])
    def one(events):
        met.update(converse(begin, events, timing))

    one()
    assert all(met[mishap] for mishap in MISHAPS)


class TestConversations(OneEngine):
    SETTINGS = (
        ("offload", "auto"),
        ("host_pool_gib", (256 if ON_GPU else 96) * HOST_PAGE_GIB),
        ("explain", True),
        ("remember", True),
    )

    def test_turns_resume_from_the_ends_of_a_prompt_and_of_a_reply(self, run):
        run.add("long")
        run.empty_the_gpu()
        run.add_prompt("long+7", PROMPTS["long"] + run.outputs["long"].outputs[0].token_ids[:7], 3)
        run.empty_the_gpu()
        run.add("edge")
        run.assert_stock("long", "long+7", "edge")
        assert [run.outputs[name].num_cached_tokens for name in ("long+7", "edge")] == [3072, 2816]
        assert run.bytes_in("state") > 2 * 11 * run.history.block_bytes // run.rows.parts

    @pytest.mark.parametrize("event", ["abort", "preemption"])
    def test_a_turn_that_is_stopped_as_its_blocks_come_back_resumes_again(self, run, event):
        run.add("long")
        run.empty_the_gpu()
        before = run.history.conversations.resumes
        run.limit(100)
        run.add("edge")
        run.step()
        assert run.history.conversations.resumes == before + 1 and "edge" not in run.outputs
        run.abort("edge") if event == "abort" else run.preempt_last()
        run.limit(0)
        run.step(), run.step()
        run.overwrite_free_blocks()
        run.limit(701)
        if event == "abort":
            run.add("edge")
        run.assert_stock("long", "edge")
        assert run.history.conversations.resumes == before + 2

    @pytest.mark.parametrize("late", [pytest.param(False, marks=pytest.mark.long), True])
    def test_a_turn_resumes_just_as_another_is_aborted_in_the_background(self, run, late):
        with parked_turn(run, late) as orders:
            run.abort("edge")
            run.add("branch")
            run.assert_stock("long", "tiny", "branch")
        assert sum(len(step.resumed) for step in orders) == 2 and not run.history.parked
        assert run.outputs["branch"].num_cached_tokens == 2816

    @pytest.mark.long
    @pytest.mark.parametrize("late", [False, True])
    def test_preemptions_during_a_resume_in_the_background_and_just_after_it(self, run, late):
        """vLLM preempts only what runs, so the turn itself can be hit from its first chunk on."""
        with parked_turn(run, late, first_chunk=100) as orders:
            run.preempt_last()
            while "edge" not in run.schedules[-1].tokens:
                run.step()
            run.preempt_last(), run.preempt_last()
            run.limit(0)
            run.step(), run.step()
            run.overwrite_free_blocks()
            run.limit(701)
            run.assert_stock("long", "tiny", "edge")
        starts = [step.tokens["edge"][0] for step in run.schedules if "edge" in step.tokens]
        assert run.preempted == {"tiny", "edge"} and starts[:2] == [2816, 2816]
        assert any(step.resumed for step in orders)

    @pytest.mark.parametrize("parks", [pytest.param(False, marks=pytest.mark.long), True])
    def test_a_turn_resumes_though_another_gets_its_evicted_snapshots_pages_at_once(self, run, parks):
        conversations = run.history.conversations
        restore = conversations.restore
        run.add("long")
        run.empty_the_gpu()
        if parks:
            run.add("tiny")
            run.until_decoding("tiny")
        with in_background(run, late=True) as orders, run.full_host_pool(spare=1):

            def restore_and_evict(*arguments, **options):
                restore(*arguments, **options)
                conversations.forget_all()

            with mock.patch.object(conversations, "restore", restore_and_evict):
                run.add("edge", "other")
                run.step()
            read = {page for stretch in orders[0].restores for page in stretch.host_pages}
            assert read & {*run.request("other").host_pages} and bool(orders[0].resumed) == parks
        run.assert_stock("long", "edge", "other", *["tiny"] * parks)
        assert run.outputs["edge"].num_cached_tokens == 2816

    def test_a_turn_resumes_from_a_full_host_pool(self, run):
        run.add("long")
        run.empty_the_gpu()
        with run.full_host_pool():
            run.add("edge")
            run.drain()
        run.assert_stock("long", "edge")
        assert run.outputs["edge"].num_cached_tokens == 2816 and run.bytes_in("state")

    @pytest.mark.parametrize("late", [pytest.param(False, marks=pytest.mark.long), True])
    def test_a_large_resume_and_the_saves_of_a_reply_run_beside_decodes(self, run, late):
        with in_background(run, late) as orders:
            run.add("long")
            run.empty_the_gpu()
        assert {member.tokens for step in orders if step.early_saves for member in step.members.values()} == {
            1
        }
        assert all(
            member.tokens > 1 for step in orders if step.late_saves for member in step.members.values()
        )
        turn = PROMPTS["long"] + run.outputs["long"].outputs[0].token_ids[:7]
        resume_beside_a_decode(run, "long+7", turn, 3, late)
        run.assert_stock("long", "tiny", "long+7")
        assert run.outputs["long+7"].num_cached_tokens == 3072

    @pytest.mark.parametrize("damaged", ["blocks", pytest.param("windows", marks=pytest.mark.long)])
    def test_control_other_bytes_in_a_snapshot_change_the_reply(self, run, damaged):
        run.add("other")
        run.empty_the_gpu()
        snapshot, _ = run.history.conversations.index.lender(run.hashes("other"))
        pages = snapshot.state if damaged == "windows" else snapshot.runs[0].pages
        with torch.inference_mode():
            run.reads()  # Waits for the copies.
            run.rows.host.memory.tensor.view(2, run.rows.host.pages, -1)[:, pages] = 0
        run.add("other")
        assert run.finish()["other"] != run.stock_replies()["other"]

    def test_salts_keep_conversations_apart_and_a_reset_forgets_them(self, run, tagged):
        for name, salt in (("first", "a"), ("again", "a"), ("other", "b"), ("none", None)):
            tagged.add(name, random_tokens(600), 1, salt)
            run.empty_the_gpu()
        assert run.history.conversations.index.conversations == 3
        assert run.llm.reset_prefix_cache()
        assert run.history.ledger.host.free_pages == run.history.plan.host_pages
        tagged.add("after", random_tokens(600), 1, "a")
        run.drain()
        assert tagged.starts == {"first": 0, "again": 512, "other": 0, "none": 0, "after": 0}

    def test_a_shared_system_prompt_is_stored_once(self, run, tagged):
        index, sizes = run.history.conversations.index, [0]
        for number in range(4):
            tagged.add(f"user{number}", random_tokens(10 * PAGE) + random_tokens(300, 1 + number), 1)
            run.empty_the_gpu()
            sizes.append(index.held_bytes // run.history.plan.geometry.layout.host_page_bytes)
        assert [*tagged.starts.values()] == [0, 0, 10 * PAGE, 10 * PAGE] and index.conversations == 4
        # The second adds windows where it parts from the first. Each adds a page, its block and windows.
        first, second, third, fourth = (after - before for before, after in pairwise(sizes))
        assert third == fourth <= first - 10 and second < 2 * third

    def test_a_long_reply_keeps_only_its_latest_snapshot(self, run, tagged):
        tagged.add("a", random_tokens(500), 300)
        run.empty_the_gpu()
        tagged.add("next", tagged.texts["a"] + [7], 1)
        tagged.add("earlier", tagged.texts["a"][:600], 1)
        run.drain()
        assert (tagged.starts["next"], tagged.starts["earlier"]) == (768, 256)

    def test_running_requests_get_the_whole_host_pool(self, run, tagged):
        for number in range(run.history.plan.host_pages // 12):
            tagged.add(f"idle{number}", random_tokens(12 * PAGE + 1, number), 1)
        run.empty_the_gpu()
        host = run.history.ledger.host
        assert host.free_pages < host.pages // 4
        assert run.history.block_pool.make_host_room(host.pages, run.history.block_pool.host_pages([]))
        assert host.free_pages == host.pages

    def test_a_live_conversation_does_not_make_old_prefixes_outlast_newer_conversations(self, run, tagged):
        """Its turns resume from the host pool, so the GPU's copy of its first reply stays the oldest."""
        index, host, held = run.history.conversations.index, run.history.ledger.host, []
        tagged.add("live0", random_tokens(9), 2 * PAGE)
        for number in range(count := host.pages // 3):
            run.drain()
            run.script.clear()
            tagged.add(f"live{number + 1}", tagged.texts[f"live{number}"] + [5], 1)
            tagged.add(f"idle{number}", random_tokens(4 * PAGE + 1, number + 1), 1)
            held.append(index.held_bytes // run.history.plan.geometry.layout.host_page_bytes)
        size = held[2] - held[1]
        assert min(held[host.pages // size :]) > host.pages - 2 * size
        run.empty_the_gpu()
        for number in range(count - 3, count):
            tagged.add(f"back{number}", tagged.texts[f"idle{number}"], 1)
        run.drain()
        assert [*tagged.starts.values()][-3:] == [4 * PAGE] * 3

    @cpu_only
    def test_the_usage_that_routers_read_is_that_of_the_fuller_pool(self, run, tagged):
        tagged.add("idle", random_tokens(4 * PAGE, 1), 1)
        run.drain()
        tagged.add("a", random_tokens(11 * PAGE + 1), 20)
        run.until_decoding("a")
        run.step(), run.step()
        assert run.scheduler.kv_cache_manager.usage == pytest.approx(12 / run.history.plan.host_pages)
        with run.crowded():
            assert run.scheduler.kv_cache_manager.usage == 1

    def test_a_preempted_and_an_aborted_request_are_explained(self, run, tagged):
        tagged.add("a", random_tokens(600), 6)
        run.until_decoding("a")
        run.preempt_last()
        tagged.add("b", random_tokens(3), 50)
        run.until_decoding("b")
        listed = run.scheduler.connector.listed_requests()[1]
        assert listed["unfinished"] == 2
        run.abort("b")
        run.drain()
        listed = run.scheduler.connector.listed_requests()[1]
        a, b = listed["requests"][:2]
        assert (listed["unfinished"], a["state"], a["preemptions"], b["state"]) == (0, "length", 1, "abort")
        assert [phase for phase, spent in a["seconds"].items() if not spent] == ["import"]

    @pytest.mark.parametrize("timing", TIMINGS)
    def test_random_conversations_read_no_wrong_byte_and_leak_no_page(self, begin, timing):
        search(begin, timing, 30)


@pytest.mark.long
class TestFullHostPool(OneEngine):
    SETTINGS = (*TestConversations.SETTINGS, ("host_pool_gib", 36 * HOST_PAGE_GIB))
    OPTIONS = (*FAR.items(),)

    @pytest.mark.skipif(ON_GPU, reason="its pages are counted for the CPU model's windows")
    @pytest.mark.parametrize("salt", [None, "a new prompt"])
    def test_no_later_request_takes_the_pages_that_a_resume_needs(self, run, tagged, salt):
        short, long = random_tokens(PAGE + 1, 1), random_tokens(12 * PAGE + 1, 2)
        for name, prompt in (("long", long), ("short", short)):
            tagged.add(name, prompt, 1)
            run.empty_the_gpu()
        tagged.add("other", random_tokens(3), 8)
        run.until_decoding("other")
        with in_background(run, late=True) as orders:
            tagged.add("grown", short + random_tokens(30 * PAGE, 3), 1)
            tagged.add("later", long, 1, salt)
            run.drain()
        assert [*tagged.starts][-2:] == ["grown", "later"] and tagged.starts["grown"] == PAGE
        assert len(orders[0].resumed) == 1

    @pytest.mark.parametrize("timing", TIMINGS)
    def test_random_conversations_all_end_and_read_no_wrong_byte(self, begin, timing):
        search(begin, timing, 60)
