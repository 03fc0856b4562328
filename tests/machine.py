"""Everything that can happen to a cache, as a state machine. Its model is a dictionary of token lists."""

import sys
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
import pytest
import torch
from hypothesis import note
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from msgspec import structs

from hisparse import CacheSettings, CapacityError, KVManager, RequestError
from hisparse.cache import shipping
from hisparse.cache.sizing import Sizing
from hisparse.offload.prefixes import PrefixIndex, extend_hashes
from hisparse.offload.request import Snapshot
from hisparse.transport.extents import chunks
from tests import reference
from tests.reference import KEY, ROW, WINDOW, closing, content

REQUESTS, PAGES, QUERIES, CHUNK_BYTES = 4, 6, 3, 1 << 15
CHOICES = {
    "spare_pages": [0, 3, 6],
    "host_pages": [30, 80, 120],
    "hot_rows": [None, 24, 70],
    "staging_rows": [None, 400],
    "policy": ["decayed", "lru"],
    "promote_pages": [1, 32],
}
# Hypothesis favours small and repeated values, and a cache needs variety. So an operation draws from a seed.
dice = st.integers(0, 1 << 32)


@dataclass
class Running:
    tokens: list
    max_tokens: int
    floor: int  # It cannot roll back beyond this length.


@dataclass(eq=False)
class Import:
    source: Snapshot
    target: Snapshot
    tokens: list
    copies: list  # Those that have yet to land.
    aborted: bool = False


class CacheMachine(RuleBasedStateMachine):
    """`mover` carries the imports, which go from the cache to itself, and `seen` counts what happened.

    Machines whose `story` is a different seed do different things with the same draws.
    """

    def __init__(self, layout, options, mover, seen, story):
        super().__init__()
        self.rng = np.random.default_rng(story)
        self.layout, self.options, self.mover, self.seen = layout, options, mover, seen
        self.cache, self.spilling = None, False
        self.requests, self.suspended, self.indexed, self.imports = {}, {}, {}, []
        self.fresh = count(1)  # No token comes twice, so a stale row shows.

    @initialize(seed=dice)
    def start(self, seed):
        layout, rng = self.layout, self.roll(seed)
        options = {name: self.pick(rng, values) for name, values in CHOICES.items()}
        note(self.options | options)
        spare_pages, host_pages = options.pop("spare_pages"), options.pop("host_pages")
        settings = CacheSettings(
            max_requests=REQUESTS - 1,
            max_tokens=PAGES * layout.page_tokens,
            max_queries=QUERIES,
            host_bytes=host_pages * layout.host_page_bytes,
            **options,
            **self.options | {"spill_transport": "local"},
        )
        sizing = Sizing.of(layout, settings)
        gpu_bytes = sizing.gpu_bytes + sizing.line_bytes + spare_pages * layout.page_bytes
        settings = structs.replace(settings, max_requests=REQUESTS, gpu_bytes=gpu_bytes, **self.options)
        self.cache = KVManager(layout, settings, "cpu")
        self.index = PrefixIndex(self.cache.ledger, self.cache.drop)
        self.every_page_has_its_owners()
        for _ in range(2):
            self.enter(rng)

    @rule(seed=dice)
    def act(self, seed):
        """One rule for all operations: Hypothesis would leave many of several rules out of each run."""
        possible = ["admit"] * (1 if len(self.requests) == REQUESTS else 2)
        for subjects, operations in (
            (self.requests, "decode prefill reject_drafts roll_back release preempt"),
            (self.requests, "decode grow publish_prefix publish_prefix begin_import begin_import"),
            (self.indexed, "share_prefix share_prefix evict_prefixes"),
            (self.suspended, "resume resume abort_suspended"),
            (self.imports, "land_copies land_copies land_copies abort_import"),
        ):
            possible += operations.split() if subjects else []
        rng = self.roll(seed)
        note(operation := self.pick(rng, possible))
        getattr(self, operation)(rng)

    def admit(self, rng):
        self.enter(rng)

    def grow(self, rng):
        name = self.pick(rng, self.requests)
        request, longer = self.requests[name], int(rng.integers(1, PAGES * self.layout.page_tokens + 1))
        if self.unless_full(lambda: self.cache.grow(name, longer) or True):
            self.seen["growths"] += longer > request.max_tokens
            request.max_tokens = max(request.max_tokens, longer)
            self.step(rng, {name: self.chunk(rng, name)})

    def prefill(self, rng):
        self.step(rng, {name: self.chunk(rng, name) for name in self.batch(rng)})

    def decode(self, rng):
        for _ in range(rng.integers(1, 4)):
            self.step(rng, {name: rng.integers(1, QUERIES + 1) for name in self.batch(rng)})

    def reject_drafts(self, rng):
        name = self.pick(rng, self.requests)
        self.step(rng, {name: QUERIES})
        self.take_back(name, int(rng.integers(1, QUERIES + 1)))
        self.step(rng, {name: rng.integers(1, 2 * QUERIES)})

    def roll_back(self, rng):
        name = self.pick(rng, self.requests)
        most = len(self.requests[name].tokens) - self.requests[name].floor
        self.take_back(name, int(rng.choice([most, most + 1, rng.integers(most + 1)])))

    def publish_prefix(self, rng):
        page = self.layout.page_tokens
        name = self.pick(rng, self.requests)
        tokens = self.requests[name].tokens
        if rng.random() < 0.8 or len(tokens) < page:
            self.step(rng, {name: page - len(tokens) % page})
        if len(tokens) >= page and (snapshot := self.save(name)):
            self.index.add(self.hashes(tokens), snapshot)
            self.indexed[snapshot] = list(tokens)
            self.forget_evicted()

    def share_prefix(self, rng):
        page = self.layout.page_tokens
        prompt = self.indexed[self.pick(rng, self.indexed)]
        known = [own for own in self.indexed.values() if len(own) % page == 0 and prompt[: len(own)] == own]
        found = self.index.find(self.hashes(prompt))
        assert self.indexed.get(found) == max(known, key=len, default=None)
        if found:
            self.seen["shared prefixes"] += self.enter(rng, found, self.indexed[found])

    def evict_prefixes(self, rng):
        host, before = self.cache.pools.host, len(self.indexed)
        wanted = host.free_pages + rng.integers(1, 12)
        made = self.index.make_room(wanted)
        self.forget_evicted()
        assert host.free_pages >= wanted if made else len(self.indexed) == before
        self.seen["evictions"] += made

    def preempt(self, rng):
        name = self.pick(rng, self.requests)
        if snapshot := self.save(name):
            self.suspended[snapshot] = self.leave(name)

    def resume(self, rng):
        snapshot = self.pick(rng, self.suspended)
        if self.enter(rng, snapshot, self.suspended[snapshot]):
            self.seen["resumptions"] += 1
            if rng.random() < 0.7:
                self.discard(snapshot)

    def abort_suspended(self, rng):
        self.discard(self.pick(rng, self.suspended))

    def release(self, rng):
        self.leave(self.pick(rng, self.requests))

    def begin_import(self, rng):
        name = self.pick(rng, self.requests)
        if not (source := self.save(name)):
            return
        tokens = list(self.requests[name].tokens)
        lender, held = self.index.lender(self.hashes(tokens))
        if not (blank := self.unless_full(lambda: shipping.blank(self.cache, len(tokens), lender, held))):
            return self.cache.drop(source)
        parts = shipping.parts(self.cache, source)
        wanted = [part.cut(skip, part.nbytes) for part, skip in zip(parts, blank.skip, strict=True)]
        sides = (
            [piece for chunk in chunks(side, CHUNK_BYTES) for piece in chunk]
            for side in (wanted, blank.targets)
        )
        self.imports.append(Import(source, blank.snapshot, tokens, [*zip(*sides, strict=True)]))
        self.seen["imports with lent pages"] += held > 0

    def land_copies(self, rng):
        """Some of an import's copies land, in any order. Those of an aborted one land too."""
        arriving = self.pick(rng, self.imports)
        rng.shuffle(arriving.copies)
        self.land(arriving, rng.integers(1, 2 * len(arriving.copies) + 2))
        if not arriving.copies and not arriving.aborted:
            self.seen["imports"] += self.enter(rng, arriving.target, arriving.tokens)

    def abort_import(self, rng):
        self.pick(rng, self.imports).aborted = True
        self.seen["aborted imports"] += 1

    @invariant()
    def every_page_has_its_owners(self):
        in_flight = [end for arriving in self.imports for end in (arriving.source, arriving.target)]
        records = [self.cache._requests[name] for name in self.requests]
        reference.check_owners(self.cache, records, [*self.suspended, *self.indexed, *in_flight])
        spilled, self.spilling = self.spilling, self.cache.pools.arena.spilling
        self.seen["spill area taken from pages"] += len(records) > 1 and self.spilling > spilled
        self.seen["spill area given to pages"] += len(records) > 0 and self.spilling < spilled
        self.seen["borrowed banks"] += any(record.borrowed for record in records)

    @invariant()
    def every_row_is_right(self):
        assert all(self.cache.length(name) == len(own.tokens) for name, own in self.requests.items())
        lines = {self.cache._requests[name].line: own.tokens for name, own in self.requests.items()}
        leased = {arriving.source: arriving.tokens for arriving in self.imports}
        reference.check_rows(self.cache, lines, self.suspended | self.indexed | leased)

    def teardown(self):
        if not self.cache:
            return
        with self.cache:
            if sys.exception():  # A rule was cut short, so the model may be behind the cache.
                return
            for arriving in list(self.imports):
                self.land(arriving, len(arriving.copies))
            for name in list(self.requests):
                self.leave(name)
            for snapshot in list(self.suspended):
                self.discard(snapshot)
            while self.index.evict():
                pass
            stats = self.cache.stats()
            assert [(pool.used, pool.reserved) for pool in stats.pools.values()] == [(0, 0)] * 3, "a leak"
            reference.check_owners(self.cache, [], [])
        reads = stats.total_reads
        self.seen.update(hits=reads.hits, misses=reads.misses)
        self.seen.update(spills=stats.spilled_pages, promotions=stats.promoted_pages)

    def enter(self, rng, start=None, tokens=()):
        """Admits a request if it fits, and runs its first step. One with a history may displace another."""
        name, page = next(self.fresh), self.layout.page_tokens
        pages = rng.integers(min(len(tokens) // page + 1, PAGES), PAGES + 1, size=2).max()
        max_tokens = max(int(pages * page - rng.choice([0, 1, page - 1, rng.integers(page)])), len(tokens))
        if start and self.requests and self.cache.refusal(max_tokens, start):
            self.leave(self.pick(rng, self.requests))
        foretold = self.cache.refusal(max_tokens, start)
        admitted = bool(self.unless_full(lambda: self.cache.admit(name, max_tokens, start) or True))
        assert admitted == (foretold is None)
        if admitted:
            self.requests[name] = Running(list(tokens), max_tokens, len(tokens))
            self.step(rng, {name: rng.integers(1, 2 * QUERIES) if start else self.chunk(rng, name)})
        return admitted

    def leave(self, name):
        self.cache.release(name)
        return self.requests.pop(name).tokens

    def save(self, name):
        if snapshot := self.unless_full(lambda: self.cache.save(name)):
            self.requests[name].floor = len(self.requests[name].tokens)
        return snapshot

    def discard(self, snapshot):
        self.cache.drop(snapshot)
        del self.suspended[snapshot]

    def forget_evicted(self):
        self.indexed = {snapshot: tokens for snapshot, tokens in self.indexed.items() if snapshot.owner}

    def take_back(self, name, tokens):
        request = self.requests[name]
        if tokens > len(request.tokens) - request.floor:
            with pytest.raises(RequestError, match="roll back"):
                self.cache.rollback(name, tokens)
        else:
            self.cache.rollback(name, tokens)
            del request.tokens[len(request.tokens) - tokens :]
            self.seen["rollbacks"] += tokens > 0

    def land(self, arriving, copies):
        for source, target in arriving.copies[:copies]:
            self.mover.copy(source, target)
        self.mover.wait()
        del arriving.copies[:copies]
        if not arriving.copies:
            self.imports.remove(arriving)
            self.cache.drop(arriving.source)
            self.suspended[arriving.target] = arriving.tokens
            if arriving.aborted:
                self.discard(arriving.target)

    def unless_full(self, call):
        """The call's result, or None if it was refused, which must change nothing."""
        before = self.cache.stats()
        try:
            return call()
        except CapacityError:
            assert self.cache.stats() == before
            self.seen["refusals"] += 1

    def step(self, rng, counts):
        """Writes every kind of cache as a model would, and checks what its attention would read."""
        room = {name: request.max_tokens - len(request.tokens) for name, request in self.requests.items()}
        if not (counts := {name: int(min(n, room[name])) for name, n in counts.items() if room[name]}):
            return
        step = self.cache.begin_step(counts, REQUESTS if rng.random() < 0.5 else None)
        spans, new = [], []  # Each request's tokens, and the positions of the new ones.
        for name, tokens in counts.items():
            request = self.requests[name]
            new += islice(self.fresh, tokens)
            request.tokens += new[-tokens:]
            if self.layout.window_tokens:
                request.floor = max(request.floor, len(request.tokens) - 8)
            spans.append((np.array(request.tokens), np.arange(-tokens, 0) + len(request.tokens)))
        new += [0] * (step.shape.tokens - len(new))
        for layer in self.layout.layers:
            caches, width = self.cache.layer(layer.index), self.layout.row_format.elements
            if self.layout.window_tokens:
                window = caches.append_window(step, content(new, layer, WINDOW, width))
                self.check_windows(window, layer, spans)
            for kind, _, state in reference.rings(self.cache, layer):
                for line, (tokens, positions) in zip(step.segments.line, spans, strict=False):
                    last = positions[-state.shape[1] :]
                    state[line, last % state.shape[1]] = content(tokens[last], layer, kind, state.shape[2])
            if layer.ratio:
                caches.append(step, content(new, layer, ROW, width))
            if layer.selects:
                caches.append_keys(step, content(new, layer, KEY, self.layout.key_format.elements))
                rows, wanted = self.choose_rows(rng, spans, step.shape.tokens)
                selection = caches.select(step, rows)
            if layer.offloadable:
                expected = content(wanted, layer, ROW, width) * (rows >= 0)[..., None]
                assert torch.equal(caches.gather(selection), expected), "a wrong row was gathered"

    def choose_rows(self, rng, spans, padded):
        """Distinct rows for each token, and their tokens. The first and the newest recur, and so hit."""
        k, ratio, first = self.layout.top_k, self.layout.ratio, 0
        rows, wanted = np.full((padded, k), -1), np.zeros((padded, k), dtype=np.int64)
        for tokens, positions in spans:
            visible = ((positions + 1) // ratio)[:, None]
            anywhere = (rng.random((len(positions), k - 3)) * visible).astype(np.int64)
            own = np.sort(np.hstack([visible * 0, visible - 1, visible - 2, anywhere]))
            own[(np.diff(own, prepend=-1) == 0) | (own < 0) | (own >= visible)] = -1
            part = slice(first, first := first + len(own))
            rows[part], wanted[part] = own, np.append(closing(tokens, ratio), 0)[own]
        return torch.from_numpy(rows).int(), wanted

    def check_windows(self, window, layer, spans):
        """Those of each request's first and last new token."""
        store, base, ring, size = window
        slots, wanted, first = [], [], 0
        for tokens, positions in spans:
            for token in {0, len(positions) - 1}:
                seen = np.arange(max(positions[token] + 1 - size, 0), positions[token] + 1)
                slots.append(int(base[first + token]) + seen % ring)
                wanted.append(tokens[seen])
            first += len(positions)
        reference.assert_rows(store, np.hstack(slots), np.hstack(wanted), layer, WINDOW, "a window")

    def chunk(self, rng, name):
        """A number of tokens. It often stops just short of a page's end, for decode to cross."""
        page, length = self.layout.page_tokens, len(self.requests[name].tokens)
        to_edge = rng.integers(1, 4) * page - length % page - rng.integers(6)
        return max(rng.choice([to_edge, to_edge, rng.integers(2 * page), 1]), 1)

    def batch(self, rng):
        return rng.permutation(list(self.requests))[: rng.integers(1, REQUESTS + 1)].tolist()

    def hashes(self, tokens):
        extend_hashes(hashes := [], tokens, self.layout.page_tokens)
        return hashes

    def roll(self, seed):
        self.rng = np.random.default_rng([seed, self.rng.integers(1 << 32)])
        return self.rng

    @staticmethod
    def pick(rng, choices):
        return list(choices)[rng.integers(len(choices))]
