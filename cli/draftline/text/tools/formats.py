"""How each family of models writes a tool call. A new family is a row of `FORMATS`.

In the texts, `{name}` is the tool's name, `{id}` is nine letters or digits, and `{start}` is the start of the
answer.
"""

from typing import Literal, NamedTuple


class CallFormat(NamedTuple):
    signs: tuple[str, ...]
    """A chat template that has all of these is of the family."""
    markers: tuple[str, ...]
    """Once the model has written one of these, it is calling a tool."""
    opens: tuple[str, ...]
    """The ways to write everything up to the first call's arguments, marker included."""
    closes: str = ""
    """What follows each call's arguments."""
    again: str = ""
    """Like `opens`, for a further call. Empty if a reply has only one."""
    ends: str = ""
    """What follows the last call."""
    syntax: Literal["json", "tags", "gemma"] = "json"
    has_short_ids: bool = False
    """Whether the template refuses an id that is not nine letters or digits."""
    in_thought: str = ""
    """The whole opening with which the model may start a call though it has not closed its reasoning."""
    outlines_schemas: bool = False
    """Whether the template prints a schema keyword by keyword, and not as JSON."""


_HERMES = '<tool_call>\n{"name": "{name}", "arguments": '
_CODER = "<tool_call>\n<function={name}>\n"
_GEMMA = "<|tool_call>call:{name}{"
_NEMO = '{"name": "{name}", "arguments": '
_BARE = (_NEMO, '{\n  "name": "{name}",\n  "arguments": ')
_LLAMA = [
    f'{tag}{{{kind}"name": "{{name}}"'
    for tag in ("", "<|python_tag|>")
    for kind in ("", '"type": "function", ')
]
_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
_KINDS = (" json", " <|constrain|>json", "<|constrain|>json", " code", "")


def _mistral(opens: str, *signs: str) -> CallFormat:
    return CallFormat(signs, ("[TOOL_CALLS]",), (opens,), again=opens, has_short_ids=True)


FORMATS = {
    "Qwen3 Coder": CallFormat(
        signs=("<tool_call>", "<function=", "<parameter="),
        # It sometimes leaves the first tag out.
        markers=("<tool_call>", "{start}<function={name}>", "\n<function={name}>"),
        opens=(_CODER, "<function={name}>\n", "\n<function={name}>\n"),
        closes="\n</tool_call>",
        again=f"\n{_CODER}",
        syntax="tags",
        in_thought=_CODER,
    ),
    "Qwen": CallFormat(
        signs=("<tool_call>", '"arguments', "tools"),
        markers=(
            "<tool_call>",
            *(f"{{start}}{one.rstrip()}" for one in _BARE),
        ),  # Qwen2.5 Coder writes no tag.
        opens=(_HERMES, *_BARE),
        closes="}\n</tool_call>",
        again=f"\n{_HERMES}",
    ),
    "Llama 3": CallFormat(
        signs=("<|start_header_id|>", '"parameters": ', "tool_calls"),
        markers=tuple(f"{{start}}{one}" for one in _LLAMA),
        opens=tuple(f'{one}, "parameters": ' for one in _LLAMA),
        closes="}",
    ),
    "Mistral Small 3.2": _mistral("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", "[TOOL_CALLS]", "[CALL_ID]"),
    "Mistral": _mistral("[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]", "[ARGS]"),
    "Mistral Nemo": CallFormat(
        signs=("[TOOL_CALLS]",),
        markers=("[TOOL_CALLS]",),
        opens=(f"[TOOL_CALLS][{_NEMO}", f"[TOOL_CALLS] [{_NEMO}"),
        closes=', "id": "{id}"}',
        again=f", {_NEMO}",
        ends="]",
        has_short_ids=True,
    ),
    "Granite 3": CallFormat(
        signs=("<|start_of_role|>", "<|tool_call|>"),
        markers=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 1B writes the second, as plain text.
        opens=(f"<|tool_call|>[{_NEMO}", f"<tool_call>[{_NEMO}"),
        closes="}",
        again=f", {_NEMO}",
        ends="]",
    ),
    "gpt-oss": CallFormat(
        signs=("<|channel|>", "<|call|>"),
        markers=("{start}to=functions.", *(f"{channel} to=functions." for channel in _CHANNELS)),
        opens=tuple(
            f"{header}{kind}<|message|>"
            for channel in _CHANNELS
            for header in (f"to=functions.{{name}}{channel}", f"{channel} to=functions.{{name}}")
            for kind in _KINDS
        ),
        outlines_schemas=True,
    ),
    "Gemma 4": CallFormat(
        signs=("<|tool_call>",),
        markers=("<|tool_call>",),
        opens=(_GEMMA,),
        closes="<tool_call|>",
        again=_GEMMA,
        syntax="gemma",
        in_thought=_GEMMA,
        outlines_schemas=True,
    ),
}

TAUGHT = FORMATS["Qwen"]
"""A model of any other family is taught this one in its system prompt."""


def format_of(template: str) -> CallFormat | None:
    return next((one for one in FORMATS.values() if all(sign in template for sign in one.signs)), None)
