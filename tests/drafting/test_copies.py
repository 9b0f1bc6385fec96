"""An agent's edit copies a file that the prompt shows in another spelling. The model is scripted."""

import json

import pytest

from draftline import Engine
from draftline.text.files import Text
from draftline.text.respelling import respelt
from tests.rigs import puppet
from tests.rigs.clocks import counted_clock

FILE = """def area(shape):
    \"\"\"Returns the area in "square metres".\"\"\"
    if shape["kind"] == "circle":
        return 3.14159 * shape["radius"] ** 2
    if shape["kind"] == "box":
        width, height = shape["size"]
        return width * height
    raise ValueError(f"no such kind: {shape['kind']}")


def describe(shapes, unit="m"):
    for number, shape in enumerate(shapes, 1):
        print(f"{number}.\\t{area(shape):.2f} {unit}")
    return sum(map(area, shapes))
"""
NUMBERED = {
    prefix: "".join(prefix.format(at) + line for at, line in enumerate(FILE.splitlines(keepends=True), 1))
    for prefix in ("", "{:6}\t", "{:4}→", "{}: ", "{:3} | ")
}
EDIT = {"name": "edit", "parameters": {"properties": {"old": {"type": "string"}}}}


@pytest.mark.parametrize("shown", [*NUMBERED.values(), json.dumps({"output": NUMBERED["{}: "]})])
def test_the_plain_and_the_escaped_text_are_found_unless_the_prompt_has_them(shown):
    messages = [{"role": "tool", "content": shown}]
    assert respelt(messages, in_json=False) == ("" if shown == FILE else FILE)
    assert respelt(messages, in_json=True).startswith(json.dumps(FILE)[1:-1])


@pytest.fixture(scope="module")
def model(llama_source, tmp_path_factory):
    models = llama_source / "models"
    path = tmp_path_factory.mktemp("puppet") / "m.gguf"
    puppet.write(path, models / "ggml-vocab-qwen35.gguf", models / "templates/Qwen-Qwen3-0.6B.jinja")
    with Engine(model=path, temperature=0, prompt_cache=False, threads=1, tools=[EDIT]) as engine:
        yield puppet.Puppet(engine)


@pytest.mark.parametrize("in_call", [False, True])
def test_a_copy_takes_hardly_more_passes_than_with_a_prediction(model, in_call):
    def passes(**options):
        model.engine.reset()
        counted_clock(model.engine, lambda width: 1 + width / 10)
        model.will_say(answer)
        reply = model.engine.generate(f"Use a better pi.\n{NUMBERED['{:4}→']}", **options)
        assert edited in (
            reply.text,
            *(json.loads(one["function"]["arguments"])["old"] for one in reply.tool_calls),
        )
        return reply.rounds

    edited = FILE.replace("3.14159", "math.pi")
    call = json.dumps({"name": "edit", "arguments": {"old": edited}})
    answer = f"<tool_call>\n{call}\n</tool_call>" if in_call else edited
    predicted = passes(prediction=Text(json.dumps(FILE)[1:-1] if in_call else FILE))
    print(predicted, passes(), passes(drafters="repeats,phrases,grammar"))
    assert passes() <= predicted * 1.1 + 1 < passes(drafters="repeats,phrases,grammar")
