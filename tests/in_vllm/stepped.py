"""Drives an engine a step at a time, and writes down what it was given and what it scheduled."""

from typing import NamedTuple
from unittest import mock

import torch

from tests.in_vllm.engines import CROWD, NEW_TOKENS, PROMPTS, reply, sampling


class Schedule(NamedTuple):
    tokens: dict  # By request: its tokens so far, and those of this step.
    preempted: set


def name_of(request_id):
    return request_id.split("-")[0]


def schedule_of(step):
    starts = dict(
        zip(step.scheduled_cached_reqs.req_ids, step.scheduled_cached_reqs.num_computed_tokens, strict=True)
    )
    starts |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
    tokens = {
        name_of(request): (starts[request], count) for request, count in step.num_scheduled_tokens.items()
    }
    return Schedule(tokens, {*map(name_of, step.preempted_req_ids or ())})


class Stepped:
    """It begins with an empty prefix cache. `script` lists its calls, and each step with its schedule."""

    def __init__(self, llm):
        self.llm, self.engine = llm, llm.llm_engine
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.outputs, self.script, self._budget = {}, [], self.scheduler.max_num_scheduled_tokens

    def __enter__(self):
        assert self.llm.reset_prefix_cache()
        schedule = self.scheduler.schedule

        def schedule_and_note(*arguments):
            step = schedule(*arguments)
            self.script[-1] = ("step", schedule_of(step))
            return step

        self.scheduler.schedule = schedule_and_note
        return self

    def __exit__(self, *error):
        self.abort(*PROMPTS, *CROWD, "filler")
        self.drain()
        del self.scheduler.schedule
        self.limit(self._budget)

    @property
    def schedules(self):
        return [event[1] for event in self.script if event[0] == "step"]

    @property
    def preempted(self):
        return set().union(*(schedule.preempted for schedule in self.schedules))

    def token_counts(self):
        return [[count for _, count in step.tokens.values()] for step in self.schedules if step.tokens]

    def add(self, *names, tokens=NEW_TOKENS):
        for name in names:
            self.add_prompt(name, (PROMPTS | CROWD)[name], tokens)

    def add_prompt(self, name, prompt, tokens, images=None, adapter=None):
        self.script.append(("add_prompt", name, prompt, tokens, images, adapter))
        self.outputs.pop(name, None)
        given = {"prompt_token_ids": prompt} | ({"multi_modal_data": {"image": images}} if images else {})
        self.engine.add_request(name, given, sampling(name, tokens), lora_request=adapter)

    def abort(self, *names):
        self.script.append(("abort", *names))
        self.engine.abort_request(list(names))

    def limit(self, tokens):
        """Of each further step, as if decodes took the rest."""
        self.script.append(("limit", tokens))
        self.scheduler.max_num_scheduled_tokens = tokens

    def sleep(self, level):
        """After level 2 the engine gets other weights, under which every earlier row is wrong."""
        self.script.append(("sleep", level))
        (weights,) = self.llm.apply_model(lambda model: dict(model.named_parameters()))
        weights = {name: weight for name, weight in weights.items() if not weight.is_meta}
        saved = {name: weight.data.cpu() for name, weight in weights.items()}
        # vLLM checks that the GPU has more free memory afterwards, but other tests use it too.
        with mock.patch("torch.accelerator.get_memory_info", return_value=(0, 0)):
            self.llm.sleep(level)
        self.llm.wake_up(["weights"])
        if level == 2:
            (embedding,) = (name for name in saved if name.endswith("model.embed_tokens.weight"))
            saved[embedding] = saved[embedding].flip(0)
            with torch.inference_mode():
                for name, weight in weights.items():
                    weight.data.copy_(saved[name])
        self.llm.wake_up(["kv_cache"])

    def step(self):
        assert len(self.script) < 1000, "the engine does not get there"
        self.script.append(("step", Schedule({}, set())))
        self.outputs |= {output.request_id: output for output in self.engine.step()}

    def until_decoding(self, *names):
        while not self.outputs.keys() >= set(names):
            self.step()

    def drain(self):
        while self.engine.has_unfinished_requests() or self.engine.engine_core.engine_core.batch_queue:
            self.step()
        self.step(), self.step()

    def replies(self):
        return {name: reply(out) for name, out in self.outputs.items() if out.finished and name != "filler"}
