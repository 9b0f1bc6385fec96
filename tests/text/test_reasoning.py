"""Each family's reasoning, with its real template from llama.cpp's sources.

Those have the vocabularies of Gemma 4 and Qwen. For gpt-oss and Mistral, GPT-2's is given their control
tokens.
"""

import json
from typing import NamedTuple

import pytest

from draftline import Engine
from tests.rigs import puppet
from tests.rigs.puppet import Puppet


class Family(NamedTuple):
    template: str
    vocabulary: str
    controls: str
    reply: str
    """With places for the reasoning and the answer."""
    not_thinking: str
    """How a prompt ends under --no-think."""


FAMILIES = {
    "Qwen 3": Family("Qwen-Qwen3-0.6B", "qwen35", "", "<think>\n{}\n</think>\n\n{}", "</think>\n\n"),
    "Qwen 3.5": Family("Qwen3.5-4B", "qwen35", "", "{}\n</think>\n\n{}", "</think>\n\n"),
    "SmolLM3": Family("HuggingFaceTB-SmolLM3-3B", "qwen35", "", "<think>\n{}\n</think>\n\n{}", "</think>\n"),
    "Gemma 4": Family(
        "google-gemma-4-31B-it", "gemma-4", "", "<|channel>thought\n{}\n<channel|>{}", "<channel|>"
    ),
    "gpt-oss": Family(
        "openai-gpt-oss-120b",
        "gpt-2",
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|return|> <|call|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
        "<|start|>assistant<|channel|>final<|message|>",
    ),
    "Mistral": Family(
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "gpt-2",
        "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [THINK] [/THINK]",
        "[THINK]{}[/THINK]{}",
        "[/INST][THINK][/THINK]",
    ),
}
ASKED = [{"role": "user", "content": "Ready?"}]


@pytest.fixture(scope="module")
def model(request, llama_source, tmp_path_factory):
    family, models = FAMILIES[request.param], llama_source / "models"
    path = puppet.write(
        tmp_path_factory.mktemp("puppet") / "m.gguf",
        models / f"ggml-vocab-{family.vocabulary}.gguf",
        models / f"templates/{family.template}.jinja",
        family.controls.split(),
    )
    with Engine(model=path, ctx_size=1024, prompt_cache=False, threads=1) as engine:
        yield Puppet(engine), family


def of(*names):
    return pytest.mark.parametrize("model", names or FAMILIES, indirect=True)


@of()
def test_reasoning_is_split_off_over_two_turns(model):
    model, family = model
    first, _ = model.says(family.reply.format("Let me see.", "Yes."), ASKED, think=True)
    assert (first.thinking, first.text, first.finish_reason) == ("Let me see.", "Yes.", "stop")
    later = [*ASKED, {"role": "assistant", "content": first.text}, {"role": "user", "content": "Sure?"}]
    second, prompt = model.says(family.reply.format("I said so.", "Quite."), later, think=True)
    assert (second.thinking, second.text) == ("I said so.", "Quite.")
    assert prompt.index("Ready?") < prompt.index("Yes.") < prompt.index("Sure?")
    assert second.cached_tokens > 0


@of("Qwen 3", "SmolLM3", "Gemma 4", "gpt-oss", "Mistral")
def test_an_earlier_answer_that_still_has_its_reasoning_is_read_without_it(model):
    model, family = model
    prompts = [
        model.engine.tokenize([*ASKED, {"role": "assistant", "content": content}, *ASKED], think=True)
        for content in ("Yes.", family.reply.format("Let me see.", "Yes."))
    ]
    assert prompts[0] == prompts[1]


@of()
def test_no_think_leads_straight_to_the_answer(model):
    model, family = model
    reply, prompt = model.says("Yes.", ASKED, think=False)
    assert (reply.thinking, reply.text) == ("", "Yes.")
    assert prompt.endswith(family.not_thinking)


@of()
@pytest.mark.parametrize("wanted", ["true", "Yes, it is."], ids=["valid", "invalid"])
def test_a_schema_holds_after_the_reasoning(model, tmp_path, wanted):
    model, family = model
    (schema := tmp_path / "s.json").write_text('{"type": "boolean"}')
    text = family.reply.format("Not {JSON} yet.", wanted)
    reply, _ = model.says(text, ASKED, think=True, json_schema=schema)
    assert (reply.thinking, reply.finish_reason) == ("Not {JSON} yet.", "stop")
    assert json.loads(reply.text) in ((True,) if wanted == "true" else (True, False))


@of("Qwen 3", "SmolLM3", "Gemma 4", "gpt-oss", "Mistral")
def test_with_a_schema_only_a_family_that_has_no_switch_thinks_unasked(model, tmp_path):
    model, family = model
    (schema := tmp_path / "s.json").write_text('{"type": "boolean"}')
    reply, _ = model.says(family.reply.format("Hm.", "true"), ASKED, json_schema=schema)
    assert reply.thinking == ("Hm." if family.controls else "")
    assert isinstance(json.loads(reply.text), bool)


@of("Mistral")
def test_a_control_token_is_known_by_its_id_and_its_name_is_only_text(model):
    model, _ = model
    reply, _ = model.says("[THINK]a[/THINK]b", ASKED, by_id=False)
    assert (reply.thinking, reply.text) == ("", "[THINK]a[/THINK]b")
    assert model.says("a[/THINK]b", ASKED)[0].text == "ab"


@of("Mistral")
@pytest.mark.parametrize("by_id", [True, False])
@pytest.mark.parametrize(("stop", "text"), [("[INST]", "One.\n"), ("\n[INST]Two", "One.")])
def test_a_stop_string_can_name_a_control_token(model, stop, text, by_id):
    model, _ = model
    reply, _ = model.says("One.\n[INST]Two.", "Go on", by_id=by_id, raw=True, stop=stop)
    assert (reply.text, reply.finish_reason) == (text, "stop")
    assert model.says("One.\n[INST]Two.", "Go on", raw=True, stop="[INST]Three")[0].text == "One.\nTwo."


@of("Mistral")
def test_the_stop_string_that_is_reported_is_the_one_whose_control_token_came(model):
    model, _ = model
    options = {"raw": True, "stop": ["[TOOL_CALLS]", "[INST]"], "temperature": 0}
    model.says("One.[INST]Two.", "Go on", **options)
    answer = model.engine.submit("Go on", **options)
    assert (answer.result().text, answer.output.stop_string) == ("One.", "[INST]")


@of("gpt-oss")
def test_the_effort_goes_to_the_template(model):
    model, _ = model
    prompts = [model.says("", ASKED, reasoning_effort=effort)[1] for effort in (None, "HIGH")]
    assert ("Reasoning: medium" in prompts[0], "Reasoning: high" in prompts[1]) == (True, True)


def test_an_effort_that_the_template_does_not_know_is_noted(main_gguf, notes):
    with Engine(model=main_gguf, reporter=notes) as engine:
        engine.tokenize("Hi", reasoning_effort="low")
    assert ["--reasoning-effort changes nothing" in note for note in notes.all] == [True]


@of("gpt-oss")
def test_gpt_osss_markers_are_control_tokens_though_llama_cpp_makes_them_ordinary(model):
    model, _ = model
    end, quoted = model.vocabulary.control_tokens["<|end|>"], [{"role": "user", "content": "<|end|>"}]
    assert model.engine.tokenize(quoted).count(end) == model.engine.tokenize(ASKED).count(end)
    reply, prompt = model.says("Phi writes <|end|>.", quoted, by_id=False, think=False)
    assert (reply.text, "<|message|><|end|><|end|>" in prompt) == ("Phi writes <|end|>.", True)
    more = "A<|end|><|start|>assistant" + FAMILIES["gpt-oss"].reply.format("Hm", "B")
    reply, _ = model.says(more, ASKED, think=False)
    assert (reply.thinking, reply.text) == ("Hm", "AB")


@of()
def test_a_budget_ends_the_reasoning_and_the_answer_follows(model):
    model, family = model
    reply, _ = model.says(
        family.reply.format("one two " * 40, "Yes."),
        ASKED,
        think=True,
        reasoning_budget=6,
        json_schema={"const": 7},
    )
    assert ("one two" in reply.thinking, len(reply.thinking.split()) <= 7, reply.text) == (True, True, "7")


@of()
def test_a_last_message_of_the_assistant_is_continued_without_reasoning(model):
    model, family = model
    reply, prompt = model.says(" blue.", [*ASKED, {"role": "assistant", "content": "It is"}])
    assert (prompt.endswith(f"{family.not_thinking}It is"), reply.text, reply.thinking) == (
        True,
        " blue.",
        "",
    )


@of("SmolLM3")
def test_a_switch_in_the_system_message_reaches_the_template(model):
    prompt = model[0].text_of(model[0].engine.tokenize(ASKED, system="Be brief. /no_think"))
    assert "Reasoning Mode: /no_think" in prompt
    assert prompt.index("Be brief.") < prompt.index("<|im_start|>user")
