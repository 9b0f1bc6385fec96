"""What a round copies from the GPU, and how often it builds a graph."""

import llama_cpp
import pytest

from draftline import Engine
from draftline.backend.gpu_logits import GpuLogits
from draftline.backend.padding import Padding
from draftline.backend.tap import Tap
from draftline.decoding.model import are_on_device
from tests.rigs import heads
from tests.rigs.clocks import flat_clock

ASKED = {"temperature": 0, "max_tokens": 150, "strategy": "auto", "draft_max": 14, "drafters": ["model"]}


def test_trees_of_many_shapes_reuse_one_graph(pair_of, assert_plain, monkeypatch):
    def rebuilt():
        with Engine(**pair_of("llama"), ctx_size=512) as engine:
            flat_clock(engine)
            reply = engine.generate("Hi", **ASKED)
            assert_plain(pair_of("llama")["model"], engine.tokenize("Hi"), reply.tokens)
            return 1 - llama_cpp.llama_perf_context(engine._pair.main.handle).n_reused / reply.rounds

    monkeypatch.setattr(Padding, "record", lambda *_: None)  # A software GPU is not flat, and would not pad.
    padded = rebuilt()
    monkeypatch.setattr(Padding, "choose", lambda *_: 0)
    assert padded < 0.25 < 0.5 < rebuilt()


def test_only_the_rows_that_are_used_are_copied(pair_of, monkeypatch):
    def counted(self, targets, sources, wait):
        copied.extend(targets if self is engine._pair.main._gpu_logits else ())
        copy(self, targets, sources, wait=wait)

    copied, copy = [], GpuLogits.copy
    monkeypatch.setattr(GpuLogits, "copy", counted)
    with Engine(**pair_of("llama"), ctx_size=512) as engine:
        flat_clock(engine)
        reply = engine.generate("Hi", **ASKED)
    assert reply.generated_tokens <= len(copied) <= reply.generated_tokens + 2 * reply.rounds < reply.drafted


@pytest.mark.parametrize("kind", ["MTP inside", "MTP"])
@pytest.mark.parametrize("drafts", [{"draft_max": 3}, {"strategy": "auto", "draft_max": 7}])
def test_an_mtp_head_reads_the_main_models_states_on_the_gpu(tmp_path, monkeypatch, kind, drafts):
    def counted(self, states):
        fetched.extend(states if are_on_device(states) else ())
        return on_host(self, states)

    def run():
        with Engine(model=main, draft=head, ctx_size=512) as engine:
            flat_clock(engine)
            reply = engine.generate("Hi", temperature=0, max_tokens=80, drafters=["model"], **drafts)
            assert engine._pair.planner.sources["model"].states.missed == 0
            return reply

    (main, head), fetched, on_host = heads.pair(tmp_path, kind, rigged=True), [], Tap.on_host
    monkeypatch.setattr(Tap, "on_host", counted)
    monkeypatch.setattr(Padding, "record", lambda *_: None)
    there = run()
    assert 0 < len(fetched) - there.prompt_tokens + 1 < 20 < there.accepted  # Those of the prompt's start.
    monkeypatch.setattr(Tap, "leave_on_device", lambda *_: None)
    through_the_host = run()
    assert (there.tokens, there.accepted) == (through_the_host.tokens, through_the_host.accepted)
