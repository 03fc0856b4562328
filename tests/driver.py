"""Drives a cache beside an oracle that shares nothing with it: a dictionary of what was written."""

import torch

from hisparse.kernels.rows import codec
from hisparse.kernels.rows.paging import translate
from tests.support import ints


class Driver:
    def __init__(self, cache):
        self.cache, self.layout = cache, cache.layout
        self.written = {}  # (request, layer) -> a row for each token
        cache.pools.host_rows.memory.tensor.fill_(255)

    def admit(self, request, max_tokens, start=None, history=None):
        """`start` is a snapshot of the request named `history`."""
        self.cache.admit(request, max_tokens, start)
        for layer in self.layout.layers:
            rows = self.written[request, layer.index] = torch.empty(
                max_tokens, self.layout.row_format.elements
            )
            if start:
                rows[: start.tokens] = self.written[history, layer.index][: start.tokens]

    def grow(self, request, max_tokens):
        self.cache.grow(request, max_tokens)
        for layer in self.layout.layers:
            old = self.written[request, layer.index]
            self.written[request, layer.index] = torch.cat([old, old.new_empty(max_tokens, old.shape[1])])

    def step(self, counts, pad_to=None, choose=None, run=None):
        """Appends new rows to every layer, selects among all rows, and checks what comes back."""
        cache, layout = self.cache, self.layout
        tokens = [(r, cache.length(r) + i) for r, count in counts.items() for i in range(count)]
        step = cache.begin_step(counts, pad_to)
        # Small whole numbers are exact in every format. Each draw is new, so a stale row shows.
        values = torch.randint(
            -15, 16, (len(layout.layers), step.shape.tokens, layout.row_format.elements)
        ).float()
        readers = [layer for layer in layout.layers if layer.group is not None]
        selected = torch.full((sum(layer.selects for layer in readers), step.shape.tokens, layout.top_k), -1)
        expected = torch.zeros(len(readers), *selected.shape[1:], values.shape[2])
        for token, (request, position) in enumerate(tokens):
            for layer, rows in zip(layout.layers, values, strict=True):
                self.written[request, layer.index][position] = rows[token]
            selections = iter(selected)
            for layer, own in zip(readers, expected, strict=True):
                if layer.selects:
                    rows = (choose or self.newest_and_random)((position + 1) // layer.ratio)
                    next(selections)[token, : len(rows)] = rows
                own[token, : len(rows)] = self.written[request, layer.store][(rows + 1) * layer.ratio - 1]
        inputs = torch.cat([values.flatten(), selected.flatten()]).to(cache.device)
        assert torch.equal((run or self.forward)(inputs, step).cpu(), expected)
        return step

    def forward(self, inputs, step):
        layout, gathered = self.layout, []
        count = len(layout.selections) * step.shape.tokens * layout.top_k
        values = inputs[:-count].view(len(layout.layers), step.shape.tokens, -1)
        selected = iter(inputs[-count:].int().view(len(layout.selections), -1, layout.top_k))
        for layer, rows in zip(layout.layers, values, strict=True):
            caches = self.cache.layer(layer.index)
            if layer.ratio and layer.store == layer.index:
                caches.append(step, rows)
            if layer.selects:
                selection = caches.select(step, next(selected))
            if layer.group is not None:
                gathered.append(caches.gather(selection))
        return torch.stack(gathered)

    def newest_and_random(self, visible):
        rows = torch.randperm(visible)[: self.layout.top_k]
        if visible and visible - 1 not in rows and torch.rand(()) < 0.5:
            rows[0] = visible - 1
        return rows

    def check_whole_histories(self, step, counts):
        """Checks the layers that keep their rows in blocks."""
        for layer in self.layout.layers:
            if layer.ratio and layer.group is None:
                store, table, ratio = self.cache.layer(layer.index).history
                for request, line in zip(counts, step.segments.line, strict=False):
                    expected = self.written[request, layer.index][
                        ratio - 1 : self.cache.length(request) : ratio
                    ]
                    slots = translate(
                        table, line[None], ints(range(len(expected)), table.device)[None], store.page_rows
                    )
                    assert torch.equal(codec.gather(store, slots[0]).cpu(), expected)
