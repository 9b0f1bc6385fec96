import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftline.text.detokenizer import Detokenizer
from draftline.text.reasoning import FORMATS

ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|start|>assistant"
letters = st.text("abé天", min_size=1, max_size=3)


def joined(pieces, thinking=False):
    return "".join(piece.text for piece in pieces if piece.thinking == thinking)


@given(st.text("abé天", max_size=20), st.lists(letters, max_size=3), st.integers(1, 5))
def test_the_text_ends_before_the_first_stop_however_it_is_cut(text, stops, size):
    detokenizer, data, shown = Detokenizer(stops), text.encode(), ""
    for end in range(size, len(data) + size, size):
        shown += joined(detokenizer.push(data[end - size : end]))
        seen = data[:end].decode(errors="ignore")
        assert bool(detokenizer.stopped) == any(stop in seen for stop in stops)
        if detokenizer.stopped:
            assert detokenizer.stopped in stops
            text = seen[: min(seen.index(stop) for stop in stops if stop in seen)]
            break
    assert shown + joined(detokenizer.finish()) == text


def test_only_a_possible_stop_is_held_back():
    detokenizer = Detokenizer(["</s>"])
    assert [joined(detokenizer.push(piece)) for piece in (b"a <", b"/", b"b> <")] == ["a ", "", "</b> "]
    assert joined(detokenizer.finish()) == "<"


@pytest.mark.parametrize("size", [1, 2, 3, 7, 99])
@pytest.mark.parametrize(
    ("text", "opened", "thinking", "answer"),
    [
        (
            "\n<think>\nSo. a </th b\n</think>\n\nYes <think> no. More",
            False,
            "So. a </th b",
            "Yes <think> no",
        ),
        ("So\n</think> Yes", True, "So", "Yes"),
        ("<think>\n\n</think>\n\nYes", False, "", "Yes"),
        ("<think>cut off </thi", False, "cut off </thi", ""),
        (" <thin ice> </think>", False, "", " <thin ice> </think>"),
        (" <thi", False, "", " <thi"),
        ("<think>a</think>b", None, "", "<think>a</think>b"),
        ("<think>a</think><think>b", False, "a", "<think>b"),
        ("[THINK]ok[/THINK]Yes", False, "ok", "Yes"),
        ("[THINK]a</think>b", False, "a</think>b", ""),
        ("[1] is [THINK]", False, "", "[1] is [THINK]"),
        ("<|channel>thought\nok<channel|>Yes", False, "ok", "Yes"),
        (f"{ANALYSIS}ok<|end|>Yes", False, "ok", "Yes"),
        (f"{ANALYSIS}ok<|end|>{NEXT}<|channel|>final<|message|>Yes", False, "ok", "Yes"),
        (f"{ANALYSIS}a<|end|>{NEXT}{ANALYSIS}b<|end|>{NEXT}<|channel|>final<|message|>c", False, "ab", "c"),
        (f"{ANALYSIS}ok<|end|>{NEXT}<|channel|>fin", False, "ok", ""),
        ("<|channel|>final <|constrain|>json<|message|>{}", False, "", "{}"),
        (f"<|channel|>commentary<|message|>a <|end|>{NEXT}<|channel|>final<|message|>b", False, "", "a b"),
        ("<|channel|>" + "no header " * 9, False, "", "<|channel|>" + "no header " * 9),
    ],
)
def test_thinking_is_kept_apart_and_meets_no_stop(text, opened, thinking, answer, size):
    formats = () if opened is None else [*FORMATS.values()]
    detokenizer, pieces = Detokenizer(["."], formats, FORMATS["think"] if opened else None), []
    for at in range(0, len(text), size):
        pieces += [] if detokenizer.stopped else detokenizer.push(text[at : at + size].encode())
    pieces += detokenizer.finish()
    assert (joined(pieces, thinking=True), joined(pieces)) == (thinking, answer)
