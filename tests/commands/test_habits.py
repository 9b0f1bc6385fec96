"""Command lines as people bring them from llama.cpp, Ollama and `llm`, and what they do with the answers."""

import json
import shlex
import shutil

import pytest
import typer

from draftline.commands.app import app_for
from draftline.settings.llama_flags import llama_flags
from draftline.settings.resolve import resolve
from draftline.storage import folders
from draftline.text.code_blocks import first_code_block
from tests.rigs import tiny
from tests.rigs.process import assert_refused, draftline, json_of

COMMANDS = typer.main.get_command(app_for()).commands


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture
def model(main_gguf, kernels):
    return ("-m", main_gguf, "-md", "none", "--seed", 1, "-n", 5, "-t", 1)


def parsed(command, line):
    values = COMMANDS[command].make_context(command, shlex.split(line)).params
    return {
        name: [*value] if isinstance(value, tuple) else value
        for name, value in values.items()
        if value not in (None, (), False) or (name == "think" and value is False)
    }


@pytest.mark.parametrize(
    ("command", "theirs", "ours"),
    [
        (
            "run",
            "-hf a/b:Q8_0 -hfd c/d --n-predict 5 --n-gpu-layers=9 -sys 'Be brief'",
            "-m a/b:Q8_0 -md c/d -n 5 -ngl 9 -s 'Be brief'",
        ),
        (
            "run",
            "-hff m.gguf --hf-repo a/b --spec-draft-model d.gguf --grammar-file g",
            "-m a/b/m.gguf -md d.gguf --grammar g",
        ),
        (
            "run",
            "--jinja -fa Hi --no-mmap -fa on -b 512 --color --repeat-last-n 64 --mirostat 0 --typical 1.0",
            "Hi",
        ),
        (
            "run",
            r"-e -p 'a\nb' -no-cnv --top_k 3 -r END -l 5-inf",
            "-p 'a\nb' --raw --top-k 3 --stop END --logit-bias 5-inf",
        ),
        ("run", "-sys --jinja -- --jinja", "--system=--jinja -- --jinja"),
        ("chat", "-rea off -cmoe -n=5 -fa=off", "--no-think --n-cpu-moe 9999 -n 5"),
        (
            "serve",
            "-a x --reasoning on --metrics --no-webui -cb",
            "--alias x --think",
        ),
    ],
    ids=range(7),
)
def test_a_pasted_command_means_what_it_meant(command, theirs, ours):
    assert parsed(command, theirs) == parsed(command, ours) != {}


def test_the_name_of_one_of_llama_cpps_templates_is_refused_with_advice(main_gguf):
    assert_refused(draftline("run", "Hi", "-m", main_gguf, "--chat-template", "chatml"), "model's own")


def test_every_alias_leads_to_a_flag_that_exists():
    ours = {
        flag
        for name in ("run", "serve")
        for one in COMMANDS[name].params
        for flag in (*one.opts, *one.secondary_opts)
    }
    for spelling, flag in llama_flags().items():
        assert spelling not in ours
        assert flag.kind not in ("alias", "applied", "read") or flag.meaning.partition("=")[0] in ours


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--mirostat 2", "--mirostat is not an option"),
        ("--chat-template-kwargs [1]", "takes a JSON object"),
        ("-dev CUDA0", "does not support: place layers"),
        ("-cnv", "draftline chat"),
        ("--n-predict", "needs a value"),
        ("--port 1", "only of serve, worker"),
        ("--tempreature 1", "did you mean --temperature?"),
        ("--frobnicate", "see `draftline run --help`"),
    ],
)
def test_other_flags_get_advice_and_a_guess_only_if_one_is_near(words, said):
    assert_refused(draftline("run", "Hi", *words.split()), said)


def test_keys_and_chat_commands_are_treated_alike(model):
    assert "max-tokens = 7" in draftline("chat", *model, stdin=b"/set n-predict 7\n").stderr
    for line, said in (
        ("/set flash-attn on", "not needed"),
        ("/set zzz 1", "--help"),
        ("/zzz", "type /help"),
        ("/retyr", "/retry?"),
    ):
        assert_refused(draftline("chat", *model, stdin=line.encode()), said)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["Hi", "-s", "42"], "--seed 42"),
        (["Hi", "--jinja", "-fa"], "left out: --jinja"),
    ],
)
def test_a_note_names_the_likely_intent(model, words, said):
    assert said in draftline("run", *model, *words).stderr


def test_pull_takes_a_profile_or_a_model_as_a_word(model, main_gguf):
    assert draftline("profiles", "new", "mine", *model).returncode == 0
    assert json_of("pull", "mine") == json_of("pull", main_gguf) == {"model": str(main_gguf), "draft": None}
    assert_refused(draftline("pull", "absent"), "no profile named")


def test_a_model_alone_takes_a_sibling_on_disk_or_names_md_auto(hub, tmp_path, draft_gguf, kernels):
    def as_smollm(writer):
        writer.add_name("SmolLM2 Instruct")
        writer.add_tokenizer_pre("smollm")

    main = tiny.write_gguf(tmp_path / "SmolLM2-big-Instruct.gguf", kind="F32", edit=as_smollm)
    hub.add(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {"d-Q8_0.gguf": tiny.write_gguf(tmp_path / "d.gguf", edit=as_smollm)},
    )
    ask = ("run", "Hi", "-m", main, "--draft-max", 2, "-n", 9, "--json")
    assert "-md auto" in draftline(*ask).stderr
    assert draftline("pull", "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0").returncode == 0
    assert "model" in json.loads(draftline(*ask).stdout)["drafters"]
    assert "model" not in json.loads(draftline(*ask, "-md", "none").stdout)["drafters"]


def test_advice_can_work_when_the_context_is_the_largest(model):
    done = draftline("run", "x" * 3000, *model, "-c", 0)
    assert_refused(done, "trained for no more")
    assert "--ctx-size" not in done.stderr


def test_several_files_are_labelled_in_run_and_chat(model, engine, tmp_path):
    (tmp_path / "a.py").write_text("one\n")
    (tmp_path / "b.md").write_text("```\ntwo\n```\n")
    prompt = "a.py:\n```\none\n```\n\nb.md:\n````\n```\ntwo\n```\n````\n\nWhich?"
    expected, files = engine.generate(prompt, seed=1, max_tokens=5).tokens, ("-f", "a.py", "-f", "b.md")
    assert (
        json_of("run", "Which?", *files, *model)["tokens"]
        == json_of("chat", *files, *model, stdin=b"Which?\n")["tokens"]
        == expected
    )
    # As the shell leaves `-f *` after expanding it, with the question before or after.
    for words in (("Which?", "-f", "a.py", "b.md"), ("-f", "a.py", "b.md", "Which?")):
        assert json_of("run", *words, *model)["tokens"] == expected
    assert_refused(draftline("run", "-f", "a.py", "b.md", "is", "what?", *model), "b.md", "in quotes")


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("See:\n```py\na\n\nb\n```\nor\n```\nc\n```", "a\n\nb"),
        ("1. So\n   ~~~\n   a\n     b\n   ~~~", "a\n  b"),
        ("````md\n```\na\n```\n````", "```\na\n```"),
        ("```\ncut sh", "cut sh"),
        ("Use ```a``` here.", None),
    ],
)
def test_the_first_code_block(text, code):
    assert first_code_block(text) == code


def test_x_prints_only_the_code(model):
    ask = ("run", "Hi", *model, "-n", 99, "-x", "--grammar")
    assert draftline(*ask, r'root ::= "So:\n```sh\nls\n```\nDone."').stdout == "ls\n"
    done = draftline(*ask, 'root ::= "None."')
    assert (done.stdout, "no code block" in done.stderr, done.returncode) == ("None.\n", True, 0)


def editor(monkeypatch, added):
    monkeypatch.setenv("VISUAL", shlex.join(["sh", "-c", 'printf %s "$0" >> "$1"', added]))


def test_a_chat_can_be_edited_copied_and_saved_as_markdown(model, monkeypatch, tmp_path):
    editor(monkeypatch, "More")
    (copier := tmp_path / "pbcopy").write_text(f"#!/bin/sh\n{shutil.which('cat')} > copied\n")
    copier.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    lines = b"Hi\n/edit\n/edit last\n/copy\n/save notes.md\n/save notes.md\n"
    assert draftline("chat", *model, "--grammar", 'root ::= "Yes"', stdin=lines).returncode == 0
    assert (tmp_path / "copied").read_text() == "Yes"
    assert (
        tmp_path / "notes.md"
    ).read_text() == "## User\n\nHi\n\n## Assistant\n\nYes\n\n## User\n\nMoreMore\n\n## Assistant\n\nYes\n"


def test_markdown_does_not_replace_a_file_that_this_chat_did_not_write(model):
    assert draftline("chat", *model, stdin=b"Hi\n/save notes.md\n").returncode == 0
    assert_refused(draftline("chat", *model, stdin=b"/save notes.md\n"), "something other")


def test_load_lists_and_opens_the_chats_that_were_saved_automatically(model):
    draftline("chat", *model, stdin=b"About tea\n/save tea\n/clear\nAbout rain\n")
    shown = draftline("chat", *model, stdin=b"/load\n/load 3\n").stderr.splitlines()
    assert [line.split(None, 3)[::3] for line in shown[:3]] == [
        ["3", "About tea"],
        ["2", "[tea] About tea"],
        ["1", "About rain"],
    ]
    assert "user: About tea" in shown


def test_a_chat_whose_version_is_text_opens(model, tmp_path):
    (tmp_path / "c.json").write_text('{"version": "1", "messages": [{"role": "user", "content": "Hi"}]}')
    assert "1 turn" in draftline("chat", *model, stdin=b"/load c.json\n").stderr


def test_profiles_can_be_edited_and_removed(monkeypatch):
    editor(monkeypatch, "top-k = 7\n")
    assert draftline("profiles", "edit", "smollm2").returncode == 0
    assert (resolve("smollm2", {}).top_k, "SmolLM2" in resolve("smollm2", {}).model) == (7, True)
    assert_refused(draftline("profiles", "edit", "smollm2"), "not valid TOML")
    monkeypatch.delenv("VISUAL")  # With it, each command would have to start anew.
    assert draftline("profiles", "rm", "smollm2", stdin=b"y\n").returncode == 0
    assert_refused(draftline("profiles", "rm", "smollm2", "-y"), "comes with draftline")

    draftline("profiles", "new", "base")
    draftline("profiles", "new", "child", "-P", "base")
    assert_refused(draftline("profiles", "rm", "base", "-y"), "extended by child")
    draftline("profiles", "rm", "child", stdin=b"n\n")
    assert sorted(path.stem for path in folders.personal_profiles().iterdir()) == ["base", "child"]


def test_a_profile_at_a_path_works_for_a_colleague(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    (project / "t.jinja").write_text(tiny.TEMPLATE)
    (tmp_path / "s.json").write_text('{"type": "string"}')
    draftline(
        "profiles",
        "new",
        "mine",
        "-P",
        "commit-message",
        "-md",
        "none",
        "-s",
        "",
        "--json-schema",
        "s.json",
        "--top-k",
        40,
    )
    done = draftline(
        "profiles", "new", "project/share.toml", "-P", "mine", "--chat-template", "project/t.jinja"
    )
    assert ("beside it: t.jinja" in done.stderr, str(tmp_path) in (project / "share.toml").read_text()) == (
        True,
        False,
    )
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "colleague"))
    theirs = resolve(project.rename(tmp_path / "elsewhere") / "share.toml", {})
    assert (theirs.draft, theirs.system, theirs.grammar, theirs.json_schema) == (
        None,
        "",
        None,
        '{"type": "string"}',
    )
    assert (theirs.chat_template.read_text(), theirs.max_tokens, "top_k" in theirs.chosen) == (
        tiny.TEMPLATE,
        120,
        True,
    )


def test_rm_deletes_only_a_profile_and_of_a_link_only_the_link(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[project]\nname = 'x'\n")
    assert_refused(draftline("profiles", "rm", "pyproject.toml", "-y"), "not a profile")
    (tmp_path / "real.toml").write_text("temp = 0\n")
    folders.personal_profiles().mkdir(parents=True)
    (notes := folders.personal_profiles() / "mine.txt").write_text("Notes")
    for link, name in [(tmp_path / "link.toml", "link.toml"), (notes.with_suffix(".toml"), "mine")]:
        link.symlink_to(tmp_path / "real.toml")
        assert draftline("profiles", "rm", name, "-y").returncode == 0
        assert (link.is_symlink(), (tmp_path / "real.toml").exists(), notes.exists()) == (False, True, True)


def test_an_editor_that_fails_leaves_no_new_profile(monkeypatch):
    monkeypatch.setenv("VISUAL", "false")
    assert_refused(draftline("profiles", "edit", "smollm2"), "status 1")
    assert not [*folders.personal_profiles().glob("*")]


def test_escapes_apply_to_a_prompt_without_a_flag():
    assert parsed("run", r"-e 'a\nb'") == parsed("run", "'a\nb'")


def test_flags_that_name_a_file_or_hold_json_become_ours(tmp_path):
    (tmp_path / "s.txt").write_bytes("Café\n".encode("cp1252"))
    (tmp_path / "keys").write_text("# Ours\na\n\nb\n")
    theirs = """-sysf s.txt --api-key-file keys --chat-template-kwargs '{"enable_thinking": false}'"""
    ours = "-s Café --api-key a --api-key b --no-think"
    assert parsed("serve", f"{theirs} --encoding cp1252") == parsed("serve", f"{ours} --encoding cp1252")


@pytest.mark.parametrize(
    "line", ["Q -f a.py nope.py", "Q -f a.py *.rs", "Q -f a.py .", "-f a.py *.rs 'So what?'"]
)
def test_a_name_after_f_never_becomes_a_word_of_the_prompt(model, tmp_path, line):
    (tmp_path / "a.py").write_text("one")
    assert_refused(draftline("run", *shlex.split(line), *model), "cannot be read")
