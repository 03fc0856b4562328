"""Stands in for an engine's model: it tags each block and host page with its text, and checks the tags.

vLLM's scheduler, the connector and its copies are the real ones, so a step takes milliseconds.
"""

import contextlib
import zlib
from array import array
from concurrent.futures import Future

import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from tests.in_vllm.stepped import name_of, schedule_of

PAGE = 256


def _done(value):
    future = Future()
    future.set_result(value)
    return future


class Tagged:
    def __init__(self, run):
        self._run, self._managers = run, run.scheduler.kv_cache_manager.coordinator.single_type_managers
        groups = run.scheduler.kv_cache_config.kv_cache_groups
        # Nothing reads the state of layer 2, of ratio 128, across a page edge.
        self._read = [n for n, g in enumerate(groups) if ".2.attn.compressor" not in "".join(g.layer_names)]
        assert len(self._read) == len(groups) - 1
        self.texts, self._salts, self.starts = {}, {}, {}

    @contextlib.contextmanager
    def in_place(self):
        executor = self._run.engine.engine_core.engine_core.model_executor
        executor.execute_model, executor.sample_tokens = self._execute, lambda *_, **__: _done(self._output)
        try:
            yield self
        finally:
            self._run.abort(*self.texts)
            self._run.drain()
            del executor.execute_model, executor.sample_tokens

    def add(self, name, prompt, tokens, salt=None):
        self.texts[name], self._salts[name] = list(prompt), salt
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
        self._run.engine.add_request(name, {"prompt_token_ids": prompt, "cache_salt": salt}, params)

    @torch.inference_mode()
    def _execute(self, step, non_block):
        connector, ids, sampled = get_kv_transfer_group(), [*step.num_scheduled_tokens], []
        connector.bind_connector_metadata(step.kv_connector_metadata)
        connector.start_load_kv(None)
        spans = schedule_of(step).tokens
        self.starts |= {name_of(new.req_id): new.num_computed_tokens for new in step.scheduled_new_reqs}
        self._check(step, [0])
        for request in ids:
            text, (start, count) = self.texts[name_of(request)], spans[name_of(request)]
            for place, tag in self._places(request, range(len(self._managers)), start, start + count):
                place.view(torch.int32).fill_(tag)
            if start + count == len(text):
                text.append(self._tag(request, len(text)) % 200)
            sampled.append(text[start + count :][:1] if self._samples(request) else [])
        self._check(step, self._read[1:])  # vLLM lets a request read windows that its step writes.
        connector.finish_forward()
        connector.wait_for_save()
        report = KVConnectorOutput(
            finished_recving=connector.get_transfer_results(step.finished_req_ids).finished_recving,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        self._output = ModelRunnerOutput(ids, sampled_token_ids=sampled, kv_connector_output=report)
        return _done(None if ids else self._output)

    def _check(self, step, groups):
        for new in step.scheduled_new_reqs:
            for place, tag in self._places(new.req_id, groups, None, new.num_computed_tokens):
                assert place.view(torch.int32).tolist() == [tag], "a request starts from other bytes"

    def _samples(self, request):
        return not self._run.scheduler.requests[request].is_prefill_chunk

    def _tag(self, request, tokens):
        name = name_of(request)
        return (
            zlib.crc32(repr(self._salts[name]).encode() + array("i", self.texts[name][:tokens]).tobytes())
            >> 1
        )

    def _places(self, request, groups, start, end):
        """Both ends of each block and host page that these tokens complete, or that token `end` reads."""
        rows = self._run.rows
        host = rows.host.memory.tensor.view(len(rows.host.stores), rows.host.pages, -1)
        for number in groups:
            manager, pool = self._managers[number], rows.blocks(number == 0)
            size, blocks = manager.block_size, manager.req_to_blocks[request]
            first = (manager.get_num_skipped_tokens(end) if start is None else start) // size
            for index in range(first, end // size):
                tag, block = self._tag(request, (index + 1) * size) ^ number, pool[blocks[index].block_id]
                yield from ((block[:4], tag), (block[-4:], tag))
                if number == 0:
                    page = self._run.history.ledger.requests[request].host_pages[index]
                    if rows.device.type == "cuda":
                        torch.cuda.synchronize()
                    yield from ((host[0, page, :4], tag), (host[-1, page, -4:], tag))
