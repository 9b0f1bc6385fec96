"""A request's `model` picks a profile."""

import shutil

import pytest

from draftline import Engine
from draftline.storage import folders
from tests.rigs import tiny


@pytest.fixture
def profiles(hub, tmp_path, monkeypatch, main_gguf):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (folder := folders.personal_profiles()).mkdir(parents=True)
    hub.add("o/absent", {"m-Q8_0.gguf": main_gguf})
    other = tiny.write_gguf(tmp_path / "other.gguf", noise=1)
    (tmp_path / "broken.gguf").write_bytes(other.read_bytes().replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"))
    for name, text in {
        "other": f'model = "{other}"\nctx-size = 512',
        "brief": f'model = "{main_gguf}"\nsystem = "Be brief."',
        "broken": f'model = "{tmp_path}/broken.gguf"',
        "absent": 'model = "o/absent"',
        "absent-draft": f'model = "{other}"\ndraft = "o/absent"',
        "plain": f'model = "{other}"\nraw = true',
        "wrong": "not TOML",
    }.items():
        (folder / f"{name}.toml").write_text(text)
    return folder


def ask(server, model, route="/v1/chat/completions"):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}]}
    return server.client.post(route, json=body | ({} if "count" in route else {"max_tokens": 12}))


def answer(server, model):
    body = ask(server, model).json()
    return body["model"], body["choices"][0]["message"]["content"]


def expected(profile=None, **options):
    with Engine(profile, threads=1, **options) as engine:
        return engine.generate("Hi", max_tokens=12, seed=5).text


def test_a_profile_on_disk_is_listed_and_loaded_and_any_other_name_gets_the_default(
    profiles, new_server, hub, main_gguf, tmp_path
):
    server = new_server("--seed", 5)
    listed = {one["id"]: one["max_model_len"] for one in server.client.get("/v1/models").json()["data"]}
    assert [*listed.items()] == [("main", 2048), ("brief", 2048), ("broken", 2048), ("other", 512)]
    assert server.client.get("/v1/models/other").json()["max_model_len"] == 512
    default = "main", expected(model=main_gguf)
    for name in ("other", "brief"):
        assert answer(server, name.upper()) == (name, expected(name))
        assert expected(name) != default[1]
    counts = [
        ask(server, name, "/v1/messages/count_tokens").json()["input_tokens"] for name in ("main", "brief")
    ]
    assert counts[0] < counts[1]
    files = (tmp_path / "other.gguf", profiles / "other.toml", "other.toml", "../profiles/other")
    for name in (
        *map(str, files),
        "gpt-5",
        "absent",
        "absent-draft",
        "o/absent",
        "plain",
        "wrong",
        "",
        None,
        7,
    ):
        assert answer(server, name) == default, name
    assert not (tmp_path / "huggingface").exists()

    refused = ask(server, "broken")
    assert (refused.status_code, "broken cannot be loaded" in refused.text) == (503, True)
    shutil.copy(main_gguf, tmp_path / "broken.gguf")
    assert answer(server, "broken") == ("broken", default[1])
    (profiles / "new.toml").write_text('extends = "other"')
    assert answer(server, "new") == ("new", expected("other"))


def test_the_servers_own_profile_keeps_its_flags(profiles, new_server, main_gguf):
    server = new_server("-P", "other", "--seed", 5, "--alias", "brief")  # It has -m too.
    default = expected(model=main_gguf)
    assert [answer(server, name) for name in ("other", "brief")] == [("other", default), ("brief", default)]
