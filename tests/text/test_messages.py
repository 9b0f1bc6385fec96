"""Conversations as other programs write them, and templates as people copy them."""

import json

import pytest

from draftline import InputError
from draftline.text.template import ChatTemplate, Sandbox
from tests.rigs import tiny

FIRST_SYSTEM_ONLY = tiny.TEMPLATE.replace(
    "in messages %}", "in messages if m.role != 'system' or m == messages[0] %}"
)


def said(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def prompt_of(engine, messages, **options):
    return bytes(
        token if token < 256 else ord("|") for token in engine.tokenize(messages, **options)
    ).decode()


def test_a_last_message_of_the_assistant_is_continued(engine):
    prompt = prompt_of(engine, said(("user", "Name a colour."), ("assistant", "My favourite is")))
    assert prompt == "||user\nName a colour.|\n|assistant\nMy favourite is"


def test_system_and_developer_messages_are_joined(engine, tmp_path):
    (template := tmp_path / "t.jinja").write_text(FIRST_SYSTEM_ONLY)
    messages = said(("system", "A"), ("developer", "Plum"), ("user", "Hi"), ("system", "Late"))
    assert (
        prompt_of(engine, messages, chat_template=template)
        == "||system\nA\n\nPlum|\n|user\nHi\n\nLate|\n|assistant\n"
    )


def test_no_real_template_loses_a_system_message(llama_source):
    sandbox, tried = Sandbox(), 0
    messages = said(
        ("system", "Apple"),
        ("system", "Plum"),
        ("user", "Hi"),
        ("assistant", "Yes"),
        ("system", "Fig"),
        ("user", "Go"),
    )
    for file in sorted((llama_source / "models/templates").glob("*.jinja")):
        template = ChatTemplate(file.read_text(), file.name, sandbox, "", "")
        try:
            is_for_chat = "Pear" in template.render(
                said(("user", "Pear"), ("assistant", "Yes"), ("user", "Go"))
            )
        except InputError:
            continue
        if is_for_chat:
            text, tried = template.render(messages), tried + 1
            assert all(word in text for word in ("Apple", "Plum", "Fig")), file.name
    sandbox.close()
    assert tried > 60


@pytest.mark.parametrize("content", [None, ""])
def test_earlier_calls_reach_a_template_that_knows_none(engine, content):
    call = {"id": "c1", "type": "function", "function": {"name": "count", "arguments": '{"item": "bolts"}'}}
    turns = [
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "41"},
    ]
    prompt = prompt_of(engine, [*said(("user", "How many?")), *turns])
    assert '{"name": "count", "arguments": {"item": "bolts"}}' in prompt
    assert "<tool_response>\n41\n" in prompt


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (
            {"role": "user", "content": [{"type": "image_url", "image_url": {}}]},
            r"content\[0\] has the type image_url",
        ),
        ({"role": "user", "content": None}, r"messages\[0\].content"),
        (
            {
                "role": "assistant",
                "tool_calls": [{"function": {"name": "f", "arguments": "[" * 300 + "]" * 300}}],
            },
            "nested too deeply",
        ),
        ({"role": "assistant", "tool_calls": [3]}, "names no function"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(engine, message, words):
    with pytest.raises(InputError, match=words):
        engine.tokenize([message])


@pytest.mark.parametrize(
    "copied",
    [json.dumps(tiny.TEMPLATE) + "\n", json.dumps(tiny.TEMPLATE)[1:-1], json.dumps(tiny.TEMPLATE) + ","],
)
def test_a_template_copied_out_of_json_is_decoded(engine, tmp_path, copied):
    (template := tmp_path / "t.jinja").write_text(copied)
    assert engine.tokenize("Hi", chat_template=template) == engine.tokenize("Hi")
