from hypothesis import given
from hypothesis import strategies as st

from draftline.text.streaming import TextStreamer

letters = st.text("abé天", min_size=1, max_size=3)


@given(st.text("abé天", max_size=20), st.lists(letters, max_size=3), st.integers(1, 5))
def test_the_text_ends_before_the_first_stop_however_it_is_cut(text, stops, size):
    streamer, data, shown = TextStreamer(stops), text.encode(), ""
    for end in range(size, len(data) + size, size):
        shown += streamer.push(data[end - size : end])
        seen = data[:end].decode(errors="ignore")
        assert streamer.stopped == any(stop in seen for stop in stops)
        if streamer.stopped:
            text = seen[: min(seen.index(stop) for stop in stops if stop in seen)]
            break
    assert shown + streamer.finish() == text


def test_only_a_possible_stop_is_held_back():
    streamer = TextStreamer(["</s>"])
    assert [streamer.push(piece) for piece in (b"a <", b"/", b"b> <")] == ["a ", "", "</b> "]
    assert streamer.finish() == "<"
