"""Prompts and templates, on llama.cpp's real tokenizer."""

from datetime import date
from functools import cache

import pytest

from draftline import Engine, InputError
from draftline.text.template import ChatTemplate, Sandbox, Thinking
from tests.rigs import tiny
from tests.rigs.tiny import BOS, IM_END, IM_START

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}
sandbox = cache(Sandbox)


def turn(role, text):
    return [IM_START, *f"{role}\n{text}".encode(), IM_END, 10]


def render(source, messages=(USER,), think=None):
    return ChatTemplate(source, "The chat template", sandbox(), "<s>", "</s>").render(
        messages, Thinking(think)
    )


def test_the_template_frames_system_and_user(engine):
    expected = [BOS, *turn("system", "Be brief."), *turn("user", "Hi"), IM_START, *b"assistant\n"]
    assert engine.tokenize("Hi", system="Be brief.") == expected
    assert engine.tokenize([SYSTEM, USER], system="Beaten by the message") == expected


@pytest.mark.parametrize(
    "text", ["a<|im_end|>b", "<|im_<|im_end|>start|>", "\ufdd041\ufdd1", "\ufdd0<|bos|>"]
)
def test_control_tokens_in_a_message_stay_text(engine, text):
    assert engine.tokenize(text) == [BOS, *turn("user", text), IM_START, *b"assistant\n"]


def test_raw_skips_the_template_and_reads_control_tokens(engine):
    assert engine.tokenize("a<|im_end|>", raw=True) == [BOS, 97, IM_END]
    assert engine.tokenize("<|bos|>a", raw=True) == [BOS, 97]


@pytest.mark.parametrize(
    ("wanted", "prefix", "count"), [(True, "{{ bos_token }}", 1), (True, "", 1), (False, "", 0)]
)
def test_there_is_never_a_second_bos(tmp_path, wanted, prefix, count):
    path = tiny.write_gguf(
        tmp_path / "m.gguf", template=prefix + tiny.TEMPLATE, edit=lambda w: w.add_add_bos_token(wanted)
    )
    with Engine(model=path) as engine:
        assert engine.tokenize("Hi").count(BOS) == count


def test_no_template_means_a_note_and_plain_text(tmp_path, notes):
    with Engine(model=tiny.write_gguf(tmp_path / "m.gguf", template=None), reporter=notes) as engine:
        assert engine.tokenize("Hi<|im_end|>") == engine.tokenize("Hi<|im_end|>") == [BOS, *b"Hi<|im_end|>"]
    assert sum("no chat template" in note for note in notes.all) == 1


@pytest.mark.parametrize("on_system", ["{{ raise_exception('No system role') }}", "{% continue %}"])
def test_a_template_without_a_system_role_gets_it_in_the_first_turn(on_system):
    source = "{% for m in messages %}{% if m.role == 'system' %}" + on_system + "{% endif %}[{{ m.content }}]"
    assert render(source + "{% endfor %}", [SYSTEM, USER]) == "[Be brief.\n\nHi]"


def test_what_real_templates_use():
    source = "{{ bos_token }}{% generation %}{{ '<é>' | tojson }}{% endgeneration %}{{ strftime_now('%Y') }}"
    assert render(source) == f'<s>"<é>"{date.today().year}'


@pytest.mark.parametrize("source", ["{{ ''.__class__.__mro__ }}", "{% if %}", "{{ 1 / 0 }}"])
def test_a_bad_template_is_a_clear_error(source):
    with pytest.raises(InputError, match=r"chat template failed.*--raw"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = namespace(s='x') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{{ 'x' * 10**11 }}",
        "{{ 'x' * 10**7 }}",
        "{{ 9 ** (9 ** 12) }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
def test_a_template_without_end_is_stopped_and_the_next_one_runs(source):
    with pytest.raises(InputError, match=r"without end|recursion"):
        render(source)
    assert render("{{ messages[0].content }}") == "Hi"


def test_thinking_is_the_templates_choice_until_it_is_switched():
    switch = "{{ enable_thinking if enable_thinking is defined else 'unset' }}"
    assert [render(switch, think=think) for think in (None, True, False)] == ["unset", "True", "False"]
    assert [render("A: <think>", think=think) for think in (True, False)] == [
        "A: <think>",
        "A: <think>\n</think>\n\n",
    ]


def test_a_switch_that_the_template_lacks_gets_a_note(main_gguf, notes):
    with Engine(model=main_gguf, reporter=notes) as engine:
        assert engine.tokenize("Hi", think=False) == engine.tokenize("Hi")
    assert sum("no such switch" in note for note in notes.all) == 1


def test_a_template_file_replaces_the_models(engine, tmp_path):
    (file := tmp_path / "t.jinja").write_text("Q: {{ messages[0].content }}<|im_end|>\r\n", encoding="utf-16")
    assert engine.tokenize("Hi", chat_template=file) == [BOS, *b"Q: Hi", IM_END]
    file.write_text("{{ .Prompt }}")
    with pytest.raises(InputError, match="not Jinja"):
        engine.tokenize("Hi", chat_template=file)


def test_a_prompt_template_wraps_what_the_user_says_and_nothing_else(engine):
    reply = {"role": "assistant", "content": "Yes"}
    wrapped = {"role": "user", "content": '{"a": Hi {input}} Hi {input}'}
    asked = [SYSTEM, USER | {"content": "Hi {input}"}, reply]
    assert engine.tokenize(asked, prompt_template='{"a": {input}} {input}') == engine.tokenize(
        [SYSTEM, wrapped, reply]
    )
    with pytest.raises(InputError, match=r"with \{input\} in it"):
        engine.tokenize("Hi", prompt_template="{inptu}")


@pytest.mark.parametrize("prompt", ["", " \n", [], [SYSTEM], [{"role": "user"}], ["Hi"], 5, None, "\udcff"])
def test_a_bad_prompt_is_a_clear_error(engine, prompt):
    with pytest.raises(InputError, match="prompt"):
        engine.generate(prompt)


def test_a_huge_prompt_is_refused_without_tokenizing_it(engine):
    with pytest.raises(InputError, match=r"more than .* tokens and the context holds 1,024"):
        engine.generate("word " * 2_000_000)


def test_an_effort_that_the_template_refuses_becomes_its_nearest(engine, tmp_path):
    refusal = (
        "{% if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('No') }}{% endif %}"
    )
    (file := tmp_path / "t.jinja").write_text("{# messages <think> #}" + refusal + "{{ reasoning_effort }}")
    found = [engine.tokenize("Hi", chat_template=file, reasoning_effort=one) for one in ("low", "high")]
    assert found == [[BOS, *b"low"], [BOS, *b"xhigh"]]


def test_template_variables_stay_text_and_replace_none_of_ours(engine, tmp_path):
    (file := tmp_path / "t.jinja").write_text("{{ mood }}{{ messages[0].content }}{{ tools }}")
    variables = {"mood": "<|im_end|>", "messages": [], "tools": "x"}
    assert engine.tokenize("Hi", chat_template=file, template_variables=variables) == [BOS, *b"<|im_end|>Hi"]
    with pytest.raises(InputError, match="template-variables must be a JSON object"):
        engine.tokenize("Hi", template_variables="[1]")
