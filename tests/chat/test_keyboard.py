"""`draftline chat` on a pseudo-terminal."""

import io
import json
import re
import stat

from rich.console import Console

from draftline.commands.terminal.live import write_markdown
from draftline.engine.reply import Piece
from tests.rigs.process import draftline
from tests.rigs.terminal import Terminal, Window

UP, CTRL_C, CTRL_D, ALT_ENTER = "\x1b[A", "\x03", "\x04", "\x1b\r"


def said(chat):
    return [message["content"] for message in chat["messages"] if message["role"] == "user"]


def test_a_turn_an_error_history_and_leaving(chat, saved, data):
    with Terminal(*chat) as terminal:
        turn = r"Hi\n[a-z]{12}\nNote: The answer was cut short.*\n12 tokens, [\d.]+ tokens/s, drafted (?s:.*)"
        assert re.fullmatch(turn, terminal.enter("Hi\r"))
        assert "[bold] is not a known key" in terminal.enter("/set [bold] 1\r")
        assert "Ctrl-D" in terminal.enter(f"dropped{CTRL_C}")
        terminal.type(CTRL_D)
        assert terminal.exit_status() == 0
    with Terminal("chat", "--continue") as terminal:
        terminal.enter()
        assert "Continuing a chat of 1 turn" in terminal.text
        for shown in ("/set [bold] 1", "Hi"):
            terminal.type(UP)
            terminal.wait_until(lambda shown=shown: terminal.text.endswith(f">>> {shown}"))
        terminal.type("!\r/exit\r")
        assert terminal.exit_status() == 0
    assert said(saved()[0]) == ["Hi", "Hi!"]
    assert stat.S_IMODE((data / "history").stat().st_mode) == 0o600


def test_several_lines_typed_or_pasted_are_one_message(chat, saved):
    pasted = "/clear\n" + "".join(f"\t{n}\n" for n in range(198)) + "/exit"
    with Terminal(*chat) as terminal:
        terminal.enter(f"one{ALT_ENTER}two\r")
        terminal.enter('"""three\r\r/four"""\r')
        terminal.enter("\x1b[200~" + pasted.replace("\n", "\r") + "\x1b[201~\r")
    assert said(saved()[0]) == ["one\ntwo", "three\n\n/four", pasted]


def test_a_file_outlasts_a_message_that_failed(chat, saved, tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    with Terminal(*chat, "-c", 100) as terminal:
        terminal.enter(f"/file {tmp_path}/notes.txt\r")
        assert "shorten the prompt" in terminal.enter("x" * 90 + "\r")
        terminal.enter("Short\r")
    assert said(saved()[0]) == ["notes\n\nShort"]


def test_commands_and_their_arguments_are_completed(chat):
    with Terminal(*chat) as terminal:
        terminal.enter()
        for keys, shown in [("/se", "/set"), (" strat", "/set strategy"), (" o", "/set strategy off")]:
            terminal.type(keys)
            menu = rf"{keys}\n +{shown.split()[-1]}"
            terminal.wait_until(lambda menu=menu: re.search(menu, terminal.text))
            terminal.type("\t")
            terminal.wait_until(lambda shown=shown: f">>> {shown}\n" in f"{terminal.text}\n")
        terminal.type("\r")
        terminal.wait_until(lambda: 'strategy = "off"' in terminal.text)


def test_ctrl_c_stops_the_reply_and_the_next_turn_is_right(chat, saved, engine, tmp_path):
    (tmp_path / "slow.gbnf").write_text('root ::= [a-z]{40} "\\n" root')
    with Terminal(*chat, "-n", -1, "-c", 30_000, "--grammar", tmp_path / "slow.gbnf") as terminal:
        terminal.enter()
        terminal.type("Hi\r")
        terminal.wait_until(lambda: re.search(r"\n[a-z]{40}", terminal.text))
        terminal.type(CTRL_C)
        terminal.wait_until(lambda: "Stopped." in terminal.text)
        terminal.enter("/set max-tokens 9\r")
        terminal.enter("More\r")
    *asked, answer = saved()[0]["messages"]
    assert len(asked[1]["content"]) >= 5
    (tmp_path / "asked.json").write_text(json.dumps([{"messages": asked}]))
    options = (*chat[1:], "-n", 9, "-c", 30_000, "--strategy", "off")
    draftline("batch", tmp_path / "asked.json", "-o", tmp_path / "out.jsonl", *options)
    assert answer["content"] == json.loads((tmp_path / "out.jsonl").read_text())["text"]


def test_a_reply_taller_than_the_window_is_shown_once_as_markdown(chat, saved):
    with Terminal(
        *chat, "-n", 600, "--grammar", "", "--temp", 2, "--no-stats", columns=40, rows=6
    ) as terminal:
        shown = terminal.enter("Hi\r")
    console = Console(file=io.StringIO(), force_terminal=True, width=40, height=6)
    write_markdown([Piece(saved()[0]["messages"][-1]["content"], None)], console)
    at_once = Window(40, 6)
    at_once.feed(console.file.getvalue().replace("\n", "\r\n").encode())
    assert shown.split() == ["Hi", *at_once.text.split()]
    assert shown.count("\n") > 6


def test_constrained_text_is_shown_as_it_is_and_drafts_can_be_coloured(chat, tmp_path):
    (tmp_path / "bold.gbnf").write_text('root ::= "**strong words**"')
    with Terminal(*chat, "-n", 40, "--grammar", tmp_path / "bold.gbnf", "--draft-max", 4) as terminal:
        assert "\n**strong words**\n17 tokens" in terminal.enter("Hi\r")
        terminal.enter("/drafts\r")
        assert "\n**strong words**\nTokens from: " in terminal.enter("Hi\r")
        assert sum(cell.fg == "green" for row in terminal.cells for cell in row) > len("draft model")


def test_what_was_shown_is_saved_when_the_terminal_closes(chat, saved):
    with Terminal(*chat, "-n", 1900, "--strategy", "off") as terminal:
        terminal.enter()
        terminal.type("Hi\r")
        terminal.wait_until(lambda: re.search("[a-z]{30}", terminal.text.partition(">>> Hi")[2]))
        shown = re.search("[a-z]{30}", terminal.text.partition(">>> Hi")[2])[0]
        assert terminal.hang_up() != 0
    (only,) = saved()
    assert (said(only), shown in only["messages"][-1]["content"]) == (["Hi"], True)
