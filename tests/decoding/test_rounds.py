import numpy as np
import pytest

from draftline import RunError
from draftline.commands.terminal.answer import summary
from draftline.decoding.model import AbortedError
from draftline.decoding.sampler import Sampler
from tests.rigs.scripted import (
    END,
    PROMPT,
    VOCAB,
    Rig,
    ScriptedModel,
    by_hand,
    chaotic,
    nearly,
    reciting,
    sometimes,
    useless,
)

DRAFTS = {"perfect": lambda script: script, "useless": useless, "random": sometimes}
STRATEGIES = pytest.mark.parametrize("strategy", ["fixed", "auto"])
SAMPLERS = {
    "greedy": Sampler(),
    "sampled": Sampler(seed=7, temperature=0.8, top_k=40, top_p=0.95, min_p=0.05),
}


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize("draft", DRAFTS.values(), ids=DRAFTS)
def test_any_draft_of_any_length_gives_the_tokens_of_plain_decoding(draft, sampler):
    expected = by_hand(chaotic(), sampler=sampler)
    assert Rig(chaotic()).reply(sampler=sampler).tokens == expected
    for length in range(1, 17):
        reply = Rig(chaotic(), draft(chaotic())).reply(sampler=sampler, draft_max=length)
        assert reply.tokens == expected
        assert reply.drafted > 0


@pytest.mark.parametrize("slope", [0, 0.05])
@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize("draft", [*DRAFTS.values(), nearly], ids=[*DRAFTS, "near"])
def test_trees_give_the_tokens_of_plain_decoding(draft, sampler, slope):
    main = ScriptedModel(chaotic(), cost=lambda width: 1 + slope * width)
    small = ScriptedModel(draft(chaotic()), cost=lambda width: 0.01)
    reply = Rig(main, small).reply(sampler=sampler, strategy="auto")
    assert reply.tokens == by_hand(chaotic(), sampler=sampler)
    assert reply.drafted > 0


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_a_model_that_drafts_for_itself_is_always_right(sampler):
    reply = Rig(chaotic(), chaotic()).reply(sampler=sampler, n=41)
    assert (reply.rounds, reply.drafted, reply.accepted) == (8, 32, 32)


@pytest.mark.parametrize(
    "penalty", [{"repeat_penalty": 1.7}, {"presence_penalty": 2}, {"frequency_penalty": 1}]
)
@pytest.mark.parametrize("draft", DRAFTS.values(), ids=DRAFTS)
@STRATEGIES
def test_penalties_never_see_a_rejected_token(penalty, draft, strategy):
    def repetitive(history):
        return chaotic()(history) / 3 + 6 * (np.arange(VOCAB) < 8)

    expected = by_hand(repetitive, 100, Sampler(**penalty))
    assert expected != by_hand(repetitive, 100)
    rig = Rig(repetitive, draft(repetitive))
    assert rig.reply(n=100, sampler=Sampler(**penalty), strategy=strategy).tokens == expected


@pytest.mark.parametrize("before", range(12))
@STRATEGIES
def test_nothing_follows_an_end_token_at_any_place_in_a_draft(before, strategy):
    said = [*b"abcdefghijkl"[:before], END]
    script = reciting([*said, *b"never"])
    rig = Rig(script, script)
    reply = rig.reply(strategy=strategy)
    assert (reply.tokens, reply.text, reply.finish_reason) == (said, "abcdefghijkl"[:before], "stop")
    assert strategy == "auto" or reply.drafted == reply.accepted == before - before // 5
    for cache in (rig.main.cache, rig.draft.cache):
        assert cache == [*PROMPT, *said][: len(cache)]


@pytest.mark.parametrize("before", range(1, 7))
@STRATEGIES
def test_a_rejected_end_token_ends_nothing(before, strategy):
    rig = Rig(reciting([*b"abcdefgh", END]), reciting([*b"abcdefgh"[:before], END]))
    assert rig.reply(strategy=strategy).text == "abcdefgh"


@pytest.mark.parametrize("length", [1, 3, 4, 16])
@pytest.mark.parametrize("n", range(1, 21))
@STRATEGIES
def test_a_stop_string_across_tokens_and_rounds(n, length, strategy):
    text = "one ST two STOP three four"
    script = reciting(list(text.encode()))
    expected = ("one ST two ", 15, "stop") if n >= 15 else (text[:n], n, "length")
    for rig in (Rig(script), Rig(script, script), Rig(script, sometimes(script))):
        reply = rig.reply(n=n, stop=("STOP", "never"), draft_max=length, strategy=strategy)
        assert (reply.text, reply.generated_tokens, reply.finish_reason) == expected
        assert len(rig.main.cache) <= len(PROMPT) + reply.generated_tokens
        assert reply.accepted < reply.generated_tokens


@pytest.mark.parametrize("text", ["天空为什么是蓝色的", "하늘은 왜 파란가요", "👨‍👩‍👧‍👦 and 🏳️‍🌈"])
def test_characters_of_several_tokens_stream_whole(text):
    script = reciting([*text.encode(), END])
    assert list(Rig(script, sometimes(script)).stream(n=100)) == list(text)
    for n in range(1, len(text.encode())):
        assert Rig(script, script).reply(n=n).text == text.encode()[:n].decode(errors="ignore")


def test_statistics_match_a_count_by_hand():
    def by_position(text):
        return lambda history: 9.0 * (np.arange(VOCAB) == text[len(history) - len(PROMPT)])

    # "a" comes with the prompt. Then bcd is accepted (+e), f_h fails at _ (+g), _ij fails at once (+h),
    # and with 3 tokens left there is room to draft ij (+k).
    main = ScriptedModel(by_position(b"abcdefghijk"), cost=lambda width: 1.125)
    draft = ScriptedModel(by_position(b"abcdef__ijk"), cost=lambda width: 0.5)
    stream = Rig(main, draft).stream(n=11, draft_max=3)
    assert "".join(text for text, source, _ in stream.pieces() if source == "model") == "bcdfij"
    reply = stream.reply
    assert reply.drafters == {"model": {"drafted": 11, "accepted": 6}}
    assert reply.text == "abcdefghijk"
    assert (reply.rounds, reply.drafted, reply.accepted) == (4, 11, 6)
    assert (reply.prompt_tokens, reply.cached_tokens, reply.generated_tokens) == (3, 0, 11)
    assert (reply.prompt_seconds, reply.decode_seconds, reply.tokens_per_second) == (1.625, 10, 1)
    assert summary(reply) == "11 tokens, 1.0 tokens/s, drafted 11, accepted 6 (55%), seed 0"


def test_text_held_back_for_a_stop_string_keeps_its_source():
    script = reciting(list("aéSTOb".encode()))
    stream = Rig(script, script).stream(n=7, stop=("STOP",), draft_max=3)
    sources = [(text, source) for text, source, _ in stream.pieces()]
    assert sources == [("a", None), ("é", "model"), ("S", "model"), ("T", None), ("O", "model"), ("b", None)]


def test_the_summary_gives_the_time_of_a_slow_prompt():
    assert summary(Rig(chaotic()).reply(list(range(100)), n=1)).endswith("seed 0, prompt read in 6.0 s")


def test_rates_that_cannot_be_measured_read_not_applicable():
    assert summary(Rig(chaotic()).reply(n=1)) == "1 token, n/a tokens/s, drafted 0, accepted 0 (n/a), seed 0"


@pytest.mark.parametrize("length", range(236, 256))
@STRATEGIES
def test_the_context_fills_to_its_last_token(length, strategy):
    prompt, rig = list(range(length)), Rig(chaotic(), sometimes(chaotic(), 0.9), context_size=256)
    reply = rig.reply(prompt, n=None, draft_max=16, strategy=strategy)
    assert (reply.tokens, reply.finish_reason) == (by_hand(chaotic(), 256 - length, prompt=prompt), "context")


@pytest.mark.parametrize("pieces", [0, 1, 2, 7])
@STRATEGIES
def test_a_consumer_that_stops_early_leaves_the_next_request_right(pieces, strategy):
    script = reciting(list(b"abcdefghijklmnopqrstuvwxyz"))
    rig = Rig(script, script)
    stream = rig.stream(strategy=strategy)
    read = [next(stream) for _ in range(pieces)]
    stream.close()
    assert (len(read), rig.scheduler.jobs) == (pieces, [])
    assert rig.main.cache == [*PROMPT, *b"abcdefghijklmnopqrstuvwxyz"][: len(rig.main.cache)]
    assert rig.reply([1, 2, 9], strategy=strategy).tokens == by_hand(script, prompt=[1, 2, 9])


@STRATEGIES
def test_a_pass_that_fails_halfway_leaves_the_next_request_right(strategy):
    rig = Rig(chaotic(), sometimes(chaotic()))
    break_once(rig.main, RunError("failed"), spoilt=1)
    with pytest.raises(RunError, match="failed"):
        rig.reply(strategy=strategy)
    reply, fresh = rig.reply(), Rig(chaotic(), sometimes(chaotic())).reply()
    assert (reply.tokens, reply.accepted, reply.cached_tokens) == (fresh.tokens, fresh.accepted, 0)


@STRATEGIES
def test_a_draft_that_fails_halfway_fails_no_request(strategy):
    rig = Rig(chaotic(), sometimes(chaotic()))
    break_once(rig.draft, RunError("failed"), spoilt=1)
    answers = [rig.queue(prompt, strategy=strategy) for prompt in (PROMPT, [5, 6])]
    rig.run()
    assert [one.result().tokens for one in answers] == [by_hand(chaotic()), by_hand(chaotic(), prompt=[5, 6])]
    assert (rig.planner.sources, rig.reply(strategy=strategy).cached_tokens > 0) == ({}, True)


@pytest.mark.parametrize("failing", ["main", "draft"])
@STRATEGIES
def test_a_pass_that_is_aborted_halfway_is_made_again_and_spares_the_cache(failing, strategy):
    rig = Rig(chaotic(), sometimes(chaotic()))
    unbroken = break_once(getattr(rig, failing), AbortedError(), spoilt=-1)
    assert rig.reply(strategy=strategy).tokens == by_hand(chaotic())
    assert getattr(rig, failing).script is unbroken
    assert rig.reply(strategy=strategy).cached_tokens == len(PROMPT) - 1


def break_once(model, failure, spoilt):
    script = model.script

    def breaking(history):
        if len(history) == 12:
            model.cache[spoilt], model.script = 77, script
            raise failure
        return script(history)

    model.script = breaking
    return script


def test_a_cache_that_cannot_roll_back_is_read_again():
    class Recurrent(ScriptedModel):
        def truncate(self, slot, length, path=()):
            return super().truncate(slot, length if length == len(self.cache) else 0)

    assert Rig(Recurrent(chaotic()), sometimes(chaotic())).reply().tokens == by_hand(chaotic())


def test_a_request_reads_only_what_is_new():
    rig = Rig(chaotic())
    longer = [*PROMPT, *rig.reply(n=10).tokens, 5, 6]
    reply = rig.reply(longer, n=1)
    assert (reply.cached_tokens, rig.main.widths[-1]) == (12, 3)
    assert reply.tokens == by_hand(chaotic(), 1, prompt=longer)


def test_scores_that_are_not_numbers_are_an_error():
    with pytest.raises(RunError, match="damaged"):
        Rig(lambda history: np.full(VOCAB, np.nan)).reply()
