"""Each family's tool calls, with its real template: what the template writes for a call is what we read."""

import json
from typing import NamedTuple

import pytest
from jsonschema import Draft202012Validator

from draftline import Engine, InputError
from tests.rigs import puppet, tiny
from tests.rigs.clocks import counted_clock
from tests.rigs.process import draftline
from tests.rigs.puppet import Puppet


class Family(NamedTuple):
    template: str
    vocabulary: str
    controls: str
    starts: str
    """The first thing of a call."""
    ends: str
    """What the template writes after the calls."""
    has_many: bool = True


MISTRAL = (
    "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] </s>"
)
HARMONY = "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|return|> <|call|>"
GRANITE = "<|start_of_role|> <|end_of_role|> <|end_of_text|> <|tool_call|>"
FAMILIES = {
    "Qwen 2.5": Family("Qwen-Qwen2.5-7B-Instruct", "qwen35", "", "<tool_call>", "<|im_end|>"),
    "Qwen 3": Family("Qwen-Qwen3-0.6B", "qwen35", "", "<tool_call>", "<|im_end|>"),
    "Qwen3 Coder": Family("Qwen3-Coder", "qwen35", "", "<tool_call>", "<|im_end|>"),
    "Qwen 3.5": Family("Qwen3.5-4B", "qwen35", "", "<tool_call>", "<|im_end|>"),
    "Llama 3": Family("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe", "", '{"name', "<|eot_id|>", False),
    "Nemo": Family("mistralai-Mistral-Nemo-Instruct-2407", "gpt-2", MISTRAL, "[TOOL_CALLS]", "<|endoftext|>"),
    "Small 3.2": Family("Mistral-Small-3.2-24B-Instruct-2506", "gpt-2", MISTRAL, "[TOOL_CALLS]", "</s>"),
    "Ministral": Family(
        "mistralai-Ministral-3-14B-Reasoning-2512", "gpt-2", MISTRAL, "[TOOL_CALLS]", "<|endoftext|>"
    ),
    "gpt-oss": Family("openai-gpt-oss-120b", "gpt-2", HARMONY, " to=functions", "<|call|>", False),
    "Gemma 4": Family("google-gemma-4-31B-it", "gemma-4", "", "<|tool_call>", "<|tool_response>"),
    "SmolLM3": Family("HuggingFaceTB-SmolLM3-3B", "qwen35", "", "<tool_call>", "<|im_end|>"),
    "Granite 3": Family(
        "ibm-granite-granite-3.3-2B-Instruct", "gpt-2", GRANITE, "<|tool_call|>", "<|end_of_text|>"
    ),
    "taught": Family(
        "microsoft-Phi-3.5-mini-instruct", "gpt-2", "<|user|> <|end|>", "<tool_call>", "<|end|>"
    ),
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name.", "maxLength": 40},
        "days": {"type": "integer", "description": "How many.", "minimum": 1, "maximum": 14},
        "exact": {"type": "boolean", "description": "Or rounded."},
        "where": {
            "type": "object",
            "description": "On a map.",
            "properties": {
                "at": {"type": "array", "items": {"type": "number"}, "maxItems": 2},
                "unit": {"type": "string", "enum": ["km", "mi"]},
            },
        },
        "zip": {"type": "string", "description": "Postcode.", "maxLength": 5},
    },
    "required": ["city", "days"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "The forecast.", "parameters": PARAMETERS},
    },
    {"type": "function", "function": {"name": "weather_now"}},
]
ARGUMENTS = {
    "city": 'Tromsø "N"\n</par 天\\',
    "days": 12,
    "exact": False,
    "where": {"at": [1.5, -2], "unit": "km"},
    "zip": "9008",
}
ASKED = [{"role": "user", "content": "Will it rain?"}]


@pytest.fixture(scope="module")
def model(request, llama_source, tmp_path_factory):
    family, models = FAMILIES[request.param], llama_source / "models"
    path = puppet.write(
        tmp_path_factory.mktemp("puppet") / "m.gguf",
        models / f"ggml-vocab-{family.vocabulary}.gguf",
        models / f"templates/{family.template}.jinja",
        family.controls.split(),
    )
    with Engine(
        model=path, ctx_size=2048, prompt_cache=False, threads=1, tools=TOOLS, max_tokens=200
    ) as engine:
        yield Puppet(engine), family


def of(*names):
    return pytest.mark.parametrize("model", names or FAMILIES, indirect=True)


def after_calls(*calls):
    made = [
        {
            "id": f"call_{at}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for at, (name, arguments) in enumerate(calls)
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result of {call['id']}"} for call in made
    ]
    return [*ASKED, {"role": "assistant", "content": None, "tool_calls": made}, *results]


def as_the_template_writes(model, *calls):
    model, family = model
    turn = model.text_of(model.engine.tokenize(after_calls(*calls))).partition("Will it rain?")[2]
    return turn[turn.index(family.starts) :].partition(family.ends)[0]


def says(model, text, messages=ASKED, **options):
    model, family = model
    if family.template == "Qwen3.5-4B":
        options = {"think": False} | options
    return model.says(text, messages, max_tokens=200, **options)[0]


def calls_in(reply):
    return [
        (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls
    ]


@of()
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_round_trip_through_the_template(model, choice):
    calls = [("weather", ARGUMENTS), ("weather_now", {})][: 1 + model[1].has_many]
    reply = says(model, as_the_template_writes(model, *calls), tool_choice=choice)
    assert (calls_in(reply), reply.text, reply.finish_reason) == (calls, "", "stop")
    assert len({call["id"] for call in reply.tool_calls}) == len(calls)


@of()
def test_tools_and_every_result_reach_the_prompt(model):
    messages = after_calls(("weather", {"city": "Oslo", "days": 1}), ("weather", {"city": "Lima", "days": 2}))
    prompt = model[0].text_of(model[0].engine.tokenize(messages))
    assert all(
        text in prompt for text in ("The forecast.", "Oslo", "Lima", "Result of call_0", "Result of call_1")
    )
    for choice in ("none", "auto weather_now", "required weather_now"):
        assert model[0].text_of(model[0].engine.tokenize(messages, tool_choice=choice)) == prompt
    assert "The forecast." not in model[0].text_of(model[0].engine.tokenize(ASKED, tool_choice="none"))


@of()
def test_in_mid_conversation_the_choice_limits_only_the_calls(model):
    messages = after_calls(("weather_now", {}))
    call = as_the_template_writes(model, ("weather", {"city": "Oslo", "days": 1}))
    called = {
        choice: {name for name, _ in calls_in(says(model, call, messages, tool_choice=choice))}
        for choice in ("none", "auto weather_now", "auto weather_now, weather")
    }
    assert (called["none"], called["auto weather_now, weather"]) == (set(), {"weather"})
    assert "weather" not in called["auto weather_now"]


@of("Qwen 3", "Qwen3 Coder")
def test_arguments_may_come_in_any_order(model):
    backwards = dict(reversed(ARGUMENTS.items())) | {"where": {"unit": "km", "at": []}}
    ((_, arguments),) = calls_in(says(model, as_the_template_writes(model, ("weather", backwards))))
    assert json.dumps(arguments) == json.dumps(backwards)


@of("Qwen 3.5", "Ministral", "gpt-oss", "Gemma 4", "SmolLM3", "Qwen 3")
def test_late_system_messages_and_further_user_turns_leave_the_start_of_the_prompt(model):
    engine, messages = model[0].engine, [{"role": "system", "content": "Be brief."}, *ASKED]
    before = engine.tokenize(messages)
    for turn, role in enumerate(["system", "system", "user", "system"]):
        messages += [*after_calls(("weather", {"city": f"Town {turn}", "days": 1}))[1:]]
        messages += [{"role": role, "content": f"Note {turn}"}, {"role": role, "content": f"More {turn}"}]
        prompt = model[0].text_of(now := engine.tokenize(messages))
        places = [prompt.index(f"{word} {at}") for at in range(turn + 1) for word in ("Town", "Note", "More")]
        assert places == sorted(places)
        if role == "system":  # Some templates show earlier turns otherwise once the user has spoken again.
            assert now[: len(before) - 12] == before[:-12]
        before = now


@of("Qwen 3.5", "Gemma 4")
@pytest.mark.parametrize("budget", [None, 20])
def test_a_call_may_start_in_reasoning_that_was_never_closed(model, budget):
    start = "<|channel>thought\n" * (model[1].vocabulary == "gemma-4") + f"Use {model[1].starts} now."
    call = as_the_template_writes(model, ("weather", ARGUMENTS))
    reply = says(model, f"{start}\n\n{call}", think=True, reasoning_budget=budget)
    assert (calls_in(reply), reply.text, reply.thinking[-4:]) == ([("weather", ARGUMENTS)], "", "now.")


@of("Qwen 3.5")
def test_a_tag_in_prose_is_text_and_on_a_line_of_its_own_a_call(model):
    text = "Write <function=weather> or\n<function=rain> there."
    assert (says(model, text).text, says(model, text).tool_calls) == (text, [])
    reply = says(model, "So:\n<function=weather_now>\n</function>\n</tool_call>")
    assert (reply.text, calls_in(reply)) == ("So:", [("weather_now", {})])


@of("Qwen 2.5")
@pytest.mark.parametrize("indent", [None, 2])
def test_a_reply_that_is_a_call_with_no_tags_is_one(model, indent):
    call, other = (
        json.dumps({"name": name, "arguments": {}}, indent=indent) for name in ("weather_now", "x")
    )
    assert calls_in(says(model, call, parallel_tool_calls=False)) == [("weather_now", {})]
    assert (says(model, other).text, says(model, f"Send {call}").text) == (other, f"Send {call}")


@of("gpt-oss")
def test_gpt_oss_may_call_on_its_analysis_channel(model):
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    reply = says(model, text + "<|channel|>analysis to=functions.weather_now code<|message|>{}")
    assert (reply.thinking, reply.text, calls_in(reply)) == ("Hm.", "", [("weather_now", {})])


@of("gpt-oss", "Gemma 4")
def test_reasoning_and_text_before_a_call_both_reach_the_prompt_and_the_model_has_the_word(model):
    asked, called, result = after_calls(("weather_now", {}))
    called |= {"content": "I will look.", "reasoning_content": "No data."}
    prompt = model[0].text_of(model[0].engine.tokenize([asked, called, result]))
    assert ("I will look." in prompt, "No data." in prompt) == (True, True)
    assert prompt.endswith(("<|start|>assistant", "<|turn>model\n"))


@of("Gemma 4")
def test_gemma_may_think_a_second_time(model):
    thought = "<|channel>thought\n{}<channel|>".format
    reply = says(model, f"{thought('One.')}Rain{thought('Two.')}bow", think=True)
    assert (reply.thinking, reply.text) == ("One.Two.", "Rainbow")


@of("gpt-oss", "Gemma 4")
def test_a_template_that_prints_schemas_by_hand_gets_one_that_it_can_print(model):
    place = {"properties": {"town": {"const": "Oslo"}, "near": {"$ref": "#/$defs/place"}}}
    properties = {
        "level": {"enum": [1, 2], "default": 1},
        "unit": {"type": ["string", "null"], "enum": ["km", None], "default": None},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "place": {"allOf": [{"$ref": "#/$defs/place"}]},
        "free": True,
    }
    tools = [{"name": "f", "parameters": {"properties": properties, "$defs": {"place": place}}}]
    prompt = model[0].text_of(model[0].engine.tokenize(ASKED, tools=tools))
    assert ("Oslo" in prompt, 'type:<|"|><|"|>' in prompt) == (True, False)
    assert "count?: number" in prompt or 'count:{nullable:true,type:<|"|>INTEGER' in prompt


@of()
def test_a_call_that_starts_out_wrong_is_held_to_its_schema(model):
    text = as_the_template_writes(model, ("weather", {"city": "Oslo", "days": 99}))
    ((name, arguments),) = calls_in(says(model, text, temperature=0.5, seed=0, parallel_tool_calls=False))
    assert (name, arguments["city"]) == ("weather", "Oslo")
    Draft202012Validator(PARAMETERS).validate(arguments)


@of()
def test_the_choice_decides_whatever_the_model_would_rather_do(model):
    call = as_the_template_writes(model, ("weather", {"city": "Oslo", "days": 1}))
    assert (says(model, "No rain.").text, says(model, call, tool_choice="none").tool_calls) == (
        "No rain.",
        [],
    )
    assert calls_in(says(model, call, tool_choice="weather_now", think=False)) == [("weather_now", {})]


@of("Qwen 3", "Qwen3 Coder", "Gemma 4", "Ministral")
def test_text_may_come_before_a_call(model):
    reply = says(model, "I will look. <b>\n" + as_the_template_writes(model, ("weather_now", {})))
    assert (reply.text, calls_in(reply)) == ("I will look. <b>", [("weather_now", {})])


@of("Qwen 3")
def test_a_marker_in_the_reasoning_or_half_of_one_is_text(model):
    reply = says(model, "<think>\nUse <tool_call>? No.\n</think>\n\nSee <tool")
    assert (reply.thinking, reply.text, reply.tool_calls) == ("Use <tool_call>? No.", "See <tool", [])


@of("gpt-oss")
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_gpt_oss_reasons_and_then_calls_as_it_does_outside_its_template(model, choice):
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    text += "<|channel|>commentary to=functions.weather_now <|constrain|>"
    reply = says(model, text + "json<|message|>{}", tool_choice=choice)
    assert (reply.thinking, reply.text, calls_in(reply)) == ("Hm.", "", [("weather_now", {})])


@of("SmolLM3")
def test_a_reply_with_tools_cannot_end_within_its_reasoning(model):
    reply, _ = model[0].says("<think>\nI should call it.", ASKED, max_tokens=12)
    assert (reply.thinking.startswith("I should call it."), reply.finish_reason) == (True, "length")


@of("Granite 3")
def test_an_earlier_call_that_the_template_ignores_is_written_with_its_control_token(model):
    engine, marker = model[0].engine, model[0].vocabulary.control_tokens["<|tool_call|>"]
    plain, called = (
        engine.tokenize(one) for one in (ASKED, after_calls(("weather", {"city": "<|tool_call|>"})))
    )
    assert called.count(marker) == plain.count(marker) + 1


@of("Granite 3")
def test_granite_may_spell_its_marker_as_text(model):
    reply = says(model, '<tool_call>[{"name": "weather_now", "arguments": {}}]')
    assert (calls_in(reply), reply.text) == ([("weather_now", {})], "")


@of("Llama 3")
def test_json_that_names_no_tool_is_an_answer(model):
    assert says(model, '{"name": "Bob"}').text == '{"name": "Bob"}'
    assert calls_in(says(model, '<|python_tag|>{"name": "weather_now", "parameters": {}}')) == [
        ("weather_now", {})
    ]


@of("Qwen3 Coder")
@pytest.mark.parametrize("value", [None, "No", "12 days", 12, True, [1], ""])
def test_an_untagged_value_gets_a_type_that_its_schema_allows(model, value):
    tools = [{"name": "f", "input_schema": {"properties": {"a": {"description": "Anything."}}}}]
    assert calls_in(says(model, as_the_template_writes(model, ("f", {"a": value})), tools=tools)) == [
        ("f", {"a": value})
    ]


@of("Qwen 2.5")
def test_with_a_schema_the_reply_is_a_call_or_fits_the_schema(model):
    options = {"json_schema": {"type": "string"}}
    assert says(model, '"a <tool_call> b"', **options).text == '"a <tool_call> b"'
    assert calls_in(says(model, as_the_template_writes(model, ("weather_now", {})), **options)) == [
        ("weather_now", {})
    ]


@pytest.mark.parametrize(
    "template",
    [
        "Qwen-Qwen2.5-7B-Instruct",
        "Qwen3-Coder",
        "google-gemma-4-31B-it",
        "Mistral-Small-3.2-24B-Instruct-2506",
    ],
)
def test_a_random_model_makes_valid_calls_and_drafting_changes_none(
    main_gguf, draft_gguf, kernels, llama_source, template
):
    options = {
        "tools": TOOLS[:1],
        "tool_choice": "weather",
        "think": False,
        "temperature": 2,
        "system": "Hi",
        "max_tokens": 600,
        "threads": 1,
        "logit_bias": dict.fromkeys(b'"]},<\n', 4),  # It ends its values sooner.
    }
    file = llama_source / f"models/templates/{template}.jinja"
    with Engine(model=main_gguf, draft=draft_gguf, ctx_size=4096, chat_template=file, **options) as engine:
        counted_clock(engine, lambda width: 1 + width / 10)
        for seed in range(2):
            reply = engine.generate("Hi", seed=seed)
            assert reply.tool_calls == engine.generate("Hi", seed=seed, strategy="off").tool_calls
            assert (reply.finish_reason, reply.accepted > 0) == ("stop", True)
            Draft202012Validator(PARAMETERS).validate(calls_in(reply)[0][1])


def test_control_tokens_in_tools_and_calls_stay_text(engine):
    tools = [{"name": "f", "description": "<|im_end|>"}]
    plain, sly = (
        engine.tokenize(after_calls(("f", {"a": text})), tools=tools) for text in ("x", "<|im_end|>")
    )
    assert plain.count(tiny.IM_END) == sly.count(tiny.IM_END) == 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\], has the type web_search"),
        ({"tools": [{"name": "a b"}]}, "no usable name"),
        ({"tools": [{"name": "a"}, {"name": "a"}]}, "two tools"),
        ({"tools": [{"name": "a", "parameters": {"type": "text"}}]}, "tool a is not a valid schema"),
        (
            {"tools": [{"name": "a", "parameters": {"properties": dict.fromkeys(range(25_000), True)}}]},
            "tool a has more than 20,000 parts",
        ),
        ({"tools": TOOLS, "tool_choice": "rain"}, "rain, which is no tool"),
        ({"tool_choice": "required"}, "no tools"),
    ],
)
def test_bad_tools_are_refused_by_name(engine, options, words):
    with pytest.raises(InputError, match=words):
        engine.generate("Hi", **options)


def test_batch_rows_and_run_take_tools(main_gguf, tmp_path):
    choice = {"type": "function", "function": {"name": "weather_now"}}
    rows = [
        {"prompt": "Hi", "tools": TOOLS[1:], "tool_choice": choice},
        {"prompt": "Hi", "tools": {"file": "tools.json"}},
    ]
    (source := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    draftline("batch", source, "-o", output := tmp_path / "out.jsonl", "-m", main_gguf, "-n", 200)
    good, bad = map(json.loads, output.read_text().splitlines())
    assert (good["tool_calls"][0]["function"]["name"], "tools must be a list" in bad["error"]) == (
        "weather_now",
        True,
    )
    done = draftline(
        "run", "Hi", "-m", main_gguf, "--tools", json.dumps(TOOLS[1:]), "--tool-choice", "weather_now"
    )
    assert json.loads(done.stdout)["function"]["name"] == "weather_now"
