"""Models of one's own: `lathe create`, `cp`, `show`, `ps` and `stop`, Ollama's routes for them, and
the commands of a terminal chat."""

import os
import random
import re
import shutil
import socket
import time
from pathlib import Path

import gguf
import pytest
from byte_models import write_model
from conftest import one_line
from go_templates import TURNS
from mock_hub import mock_hub, sha256
from ollama import ResponseError
from serving import serve, user, wait_until
from test_cli import chat, say
from test_modelfile import HI, PROMPT, add, continuation, prompt_of, store, stores, weights

__all__ = ["store", "weights"]  # fixtures

MODELFILE = f'''\
# A pirate
FROM base
TEMPLATE """{TURNS}"""
SYSTEM Say arr.
PARAMETER temperature 0
PARAMETER num_predict 30
PARAMETER num_ctx 300
MESSAGE user 1+1
MESSAGE assistant 2
LICENSE "Free
for all"
'''


@pytest.fixture
def create(lathe, store, weights, tmp_path):
    add(store, "base", weights)

    def run(text, *flags, name="m", status=0):
        (tmp_path / "Modelfile").write_bytes(text if isinstance(text, bytes) else text.encode())
        return lathe("create", name, "-f", tmp_path / "Modelfile", *flags, status=status)

    return run


def stored_files(tmp_path):
    files = (tmp_path / "lathe/v1").rglob("*")
    return sorted(path for path in files if path.is_file() and path.parent.name != "locks")


def test_a_created_model_obeys_each_part_and_outlives_its_base(lathe, create, store):
    expected = continuation(lathe, "base")
    assert create(MODELFILE).stdout == "created m\n"
    shutil.rmtree(store)
    assert lathe("run", "m", "Hi").stdout == expected
    assert "300" in lathe("run", "m", "x" * 400, status=1).stderr
    assert lathe("show", "m", "--license").stdout == "Free\nfor all\n"
    assert lathe("show", "m", "--template").stdout.strip() == TURNS.strip()
    assert all(text in lathe("show", "m").stdout for text in ["llama", "num_ctx", "Say arr."])

    shown = lathe("show", "m", "--modelfile").stdout
    lathe("cp", "m", "me/copy:v2")
    lathe("rm", "m")
    assert lathe("run", "me/copy:v2", "Hi").stdout == expected
    create(shown.replace("FROM m:latest", "FROM me/copy:v2"))
    assert lathe("show", "m", "--modelfile").stdout == shown


def test_parts_are_inherited_and_files_are_shared(lathe, create, tmp_path):
    create(MODELFILE + "PARAMETER stop a\nPARAMETER stop b")
    create('FROM m\nPARAMETER stop c\nPARAMETER num_ctx 99\nSYSTEM ""', name="child")
    lines = lathe("show", "child", "--parameters").stdout.splitlines()
    expected = ["temperature 0", "num_predict 30", "num_ctx 99", 'stop "c"']
    assert [" ".join(line.split()) for line in lines] == expected
    assert "no system" in lathe("show", "child", "--system").stderr
    create("FROM child\nSYSTEM Again.", name="child")
    models = [path for path in stored_files(tmp_path) if path.name != "manifest.json"]
    assert len(models) == 2 and models[0].samefile(models[1])


TYPED = 'FROM base\nPARAMETER temperature 0.5\nPARAMETER stop "a b"\nSYSTEM """Å "🦙"\n# b\n"""\n'


@pytest.mark.parametrize(
    "text",
    [
        TYPED,
        "\ufeff" + TYPED.replace("\n", "\r\n"),
        TYPED.encode("utf-16"),
        b"\xfe\xff" + TYPED.encode("utf-16-be"),
        TYPED.replace("FROM ", "\n\t from\t").replace("PARAMETER t", "Parameter\xa0 T").strip(),
        TYPED.replace("base", '"base" # x').replace("0.5", ".50 # y").replace('b"', 'b"  # z'),
        TYPED.replace('"a b"', "a b "),
        TYPED.replace("FROM base\n", 'SYSTEM "Less" is more\n').strip() + " # z\nFROM base # x",
    ],
    ids=range(8),
)
def test_a_modelfile_is_read_as_people_type_it(lathe, create, text):
    create(text)
    assert lathe("show", "m", "--modelfile").stdout == (
        'FROM m:latest\nSYSTEM """Å "🦙"\n# b\n"""\nPARAMETER temperature 0.5\nPARAMETER stop a b\n'
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("SYSTEM a", "no FROM line"),
        ("FROM base\n\nSYSTEM a\nb", 'line 4: "b" is none of'),
        ('FROM base\nSYSTEM """a\nb', "line 2: no line ends with the closing"),
        ("FROM base\nPARAMETER temprature 1", 'line 2: there is no parameter "temprature"'),
        ("FROM base\nPARAMETER temperature 0,7", "must be a number"),
        ("FROM base\nPARAMETER top_p 7", "must be from 0 to 1"),
        ("FROM base\nPARAMETER num_ctx 8k", "must be a whole number"),
        ("FROM base\nMESSAGE robot Hi", "system, user or assistant"),
        (b"FROM base\nSYSTEM caf\xe9", "line 2 is not UTF-8"),
        ("FROM base\nTEMPLATE {{ if .Prompt }}", "this if has"),
        ("FROM ./absent.gguf", "absent.gguf: No such file"),
        ("FROM ./Modelfile", "Modelfile"),
        ("FROM base\nDRAFT ./Modelfile", "draft"),
        ("FROM base\nFROM base", "several FROM lines"),
    ],
)
def test_a_bad_modelfile_is_explained_and_changes_nothing(create, tmp_path, text, cause):
    create("FROM base\nSYSTEM Old.")
    before = stored_files(tmp_path)
    assert cause in one_line(create(text, status=1))
    assert stored_files(tmp_path) == before


def test_files_and_folders_are_copied_in(lathe, create, tmp_path):
    path = write_model(tmp_path / "my model.gguf", seed=1)
    flags = ["Hi", "--temperature", 0, "-n", 9]
    expected = lathe("run", path, *flags).stdout
    lathe("convert", path, tmp_path / "folder")
    (tmp_path / "folder/checkpoint-1").mkdir()
    (tmp_path / "folder/checkpoint-1/model.safetensors").write_text("old")
    (tmp_path / "mmproj.gguf").write_bytes(bytes(2 * path.stat().st_size))
    create("FROM ./mmproj.gguf\nFROM ./my model.gguf", name="file")
    create("FROM folder", name="folder:a")
    create("FROM folder", "-q", "Q8_0", name="small")
    path.write_text("overwritten")
    shutil.rmtree(tmp_path / "folder")
    assert (
        lathe("run", "file", *flags).stdout == lathe("run", "folder:a", *flags).stdout == expected
    )
    (small,) = (tmp_path / "lathe/v1/models").glob("*small*/*/*")
    assert gguf.GGMLQuantizationType.Q8_0 in {t.tensor_type for t in gguf.GGUFReader(small).tensors}
    assert not any("checkpoint" in str(path) for path in stored_files(tmp_path))
    lathe("rm", "file", "folder:a", "small")
    assert not stored_files(tmp_path)


def test_a_base_that_is_not_stored_is_pulled(lathe, create, weights, monkeypatch):
    with mock_hub() as hub:
        for name in "ab":
            hub.publish_ollama(f"library/{name}:latest", weights, system=name, license="MIT")
        env = {"LATHE_OLLAMA_REGISTRY": hub.url, "no_proxy": "127.0.0.1"}
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        create("FROM a")
        assert lathe("show", "m", "--license").stdout == "MIT\n"
        with serve(env=stores() | env) as server:
            server.ollama().create("n", from_="b")
            assert "SYSTEM b" in server.ollama().show("n").modelfile


def test_a_model_has_its_own_draft(lathe, create):
    create("FROM base\nDRAFT base")
    flags = ["Hi", "--temperature", 0, "-n", 40, "--no-lookup"]
    plain, drafted = (lathe("run", name, *flags) for name in ["base", "m"])
    assert plain.stdout == drafted.stdout
    assert "accepted" in drafted.stderr and "accepted" not in plain.stderr


def test_an_adapter_is_checked_when_the_model_is_created(lathe, create, tmp_path):
    (tmp_path / "lora").mkdir()
    for name in "adapter_config.json", "adapter_model.safetensors":
        (tmp_path / "lora" / name).write_text("{}")
    assert "cannot use the adapter" in create("FROM base\nADAPTER ./lora", status=1).stderr
    lathe("show", "m", status=1)


def test_a_template_may_be_jinja_and_one_that_goes_unused_is_told(lathe, create):
    create("FROM base\nTEMPLATE {% for m in messages %}<{{ m.content }}>{% endfor %}")
    assert lathe("template", "m", stdin=HI).stdout == "<Hi>"
    assert "not used" in create("FROM base\nRENDERER qwen3.5\nTEMPLATE {{ .Prompt }}").stderr


# ---- The server ----


@pytest.fixture
def server(store, weights):
    add(store, "base", weights)
    with serve(env=stores()) as running:
        yield running


def test_ollamas_client_makes_copies_and_removes_models(lathe, server, tmp_path):
    client, path = server.ollama(), write_model(tmp_path / "m.gguf", seed=1)
    with path.open("ab") as file:
        file.write(bytes(33 << 20))  # past the limit on other bodies
    blob = "/api/blobs/sha256:" + sha256(path.read_bytes())
    server.call(blob, status=404, method="HEAD")
    examples = [*user("1+1"), {"role": "assistant", "content": "2"}]
    parts = {"template": TURNS, "system": "Say arr.", "messages": examples, "license": ["A", "B"]}
    assert (
        client.create("m", files={"m.gguf": client.create_blob(path)}, **parts).status == "success"
    )
    server.call(blob, method="HEAD")
    client.copy("m", "n")
    for name in "mn":
        assert prompt_of(server, name, prompt="Hi").removeprefix("<s>") == PROMPT
    assert client.show("n").license == "A\nB" and str(tmp_path) not in client.show("n").modelfile

    def loaded():
        lines = lathe("ps", "--port", server.port).stdout.splitlines()[1:]
        return sorted((line.split()[0], line.split()[4]) for line in lines)

    client.create("short", from_="m", parameters={"num_ctx": 200})
    client.generate("short")
    assert [name for name, _ in loaded()] == ["m:latest", "short:latest"]  # n shares m's load
    lathe("stop", "n", "--port", server.port)
    wait_until(lambda: loaded() == [("short:latest", "200")], "m to be unloaded")
    assert "not found" in one_line(lathe("stop", "absent", "--port", server.port, status=1))
    for name in "m", "n", "short":
        client.delete(name)
    assert not stored_files(tmp_path)
    with pytest.raises(ResponseError, match="404"):
        client.copy("m", "n")


def test_no_request_makes_the_server_read_a_path(server, weights, tmp_path):
    path, digest = write_model(tmp_path / "private.gguf", seed=1), f"sha256:{sha256(weights)}"
    for body in [
        {"from": str(path)},
        {"path": str(path)},
        {"modelfile": f"FROM {path}"},
        {"files": {"m.gguf": str(path)}},
        {"files": {"m.gguf": "sha256:../../../private.gguf"}},
        {"files": {"m.gguf": f"sha256:{sha256(path.read_bytes())}"}},
        {"files": {"../m.gguf": digest}},
        {"files": {str(tmp_path / "m.gguf"): digest}},
        {"from": "base", "adapters": {"a": str(path)}},
        {"from": "base", "draft_files": {"../../d": digest}},
        {"from": "base", "files": {"m.gguf": digest}},
        {"from": "base", "system": 1},
        {"from": "base", "messages": [{"role": "user"}]},
        {"from": "base", "parameters": {"stop": "x"}},
        {"from": "base", "parameters": {"top_p": 1.5}},
        {"from": "base", "model": "../m"},
        {},
    ]:
        server.call("/api/create", {"model": "m"} | body, 400)
    server.call("/api/copy", {"source": str(path), "destination": "m"}, 404)
    server.call("/api/blobs/..%2F..%2Fprivate.gguf", b"x", 400)
    server.call(f"/api/blobs/{digest}", b"other bytes", 400)
    assert not stored_files(tmp_path)
    # These name a Modelfile's paths, which only the command reads.
    server.call("/api/create", {"model": "m", "from": "base", "draft": [str(path)]})
    assert "DRAFT" not in server.ollama().show("m").modelfile


def test_an_upload_that_is_cut_short_leaves_nothing(server, tmp_path):
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        head = f"POST /api/blobs/sha256:{sha256(b'')} HTTP/1.1\r\nHost: localhost\r\n"
        link.sendall(f"{head}Content-Length: {1 << 20}\r\n\r\nsome".encode())
        wait_until(lambda: stored_files(tmp_path), "the upload to begin")
    wait_until(lambda: not stored_files(tmp_path), "the upload to be removed")
    server.call(f"/api/blobs/sha256:{sha256(b'')}", b"", 201)


def test_an_upload_that_would_fill_the_disk_is_refused_at_once(server, tmp_path):
    announced = {"Content-Length": str(shutil.disk_usage(tmp_path).total)}
    refusal = server.json(f"/api/blobs/sha256:{sha256(b'')}", b"some", 413, headers=announced)
    assert "would fill the server's disk" in refusal["error"]
    wait_until(lambda: not stored_files(tmp_path), "the upload to be removed")


def test_the_loop_leaves_writing_an_upload_to_another_thread(server, tmp_path):
    content = random.Random(1).randbytes(24 << 20)
    server.call(f"/api/blobs/sha256:{sha256(content)}", content, 201)
    assert [path.read_bytes() == content for path in stored_files(tmp_path)] == [True]
    counts = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/io")
    if not counts.exists():
        pytest.skip("the system does not count what each thread writes")
    assert int(re.search(r"wchar: (\d+)", counts.read_text())[1]) < 1 << 20


def test_an_old_blob_is_cleared_away_unless_a_client_was_just_told_of_it(server, tmp_path):
    told, forgotten, new = (f"/api/blobs/sha256:{sha256(each)}" for each in [b"a", b"b", b"c"])
    server.call(told, b"a", 201)
    server.call(forgotten, b"b", 201)
    for path in stored_files(tmp_path):
        os.utime(path, (time.time() - 25 * 3600,) * 2)
    server.call(told, method="HEAD")
    server.call(new, b"c", 201)
    assert sorted(path.read_bytes() for path in stored_files(tmp_path)) == [b"a", b"c"]


def test_only_those_who_may_pull_may_create(lathe, store, weights, tmp_path):
    add(store, "base", weights)
    blob = f"/api/blobs/sha256:{sha256(b'x')}"
    calls = [
        ("/api/create", {"model": "m", "from": "base"}),
        ("/api/copy", {"source": "base", "destination": "n"}),
        (blob, b"x"),
        (blob, None),
    ]
    with serve(env=stores()) as server:
        for path, body in calls:
            server.call(path, body, 403, headers={"X-Forwarded-For": "192.0.2.1"})
    served = write_model(tmp_path / "served.gguf")
    with serve(served, "--alias", "served", "--api-key", "k", env=stores()) as server:
        for path, body in calls:
            server.call(path, body, 401)
        assert not stored_files(tmp_path)
        assert "API key" in one_line(lathe("ps", "--port", server.port, status=1))
        assert "for ever" in lathe("ps", "--port", server.port, env={"LATHE_API_KEY": "k"}).stdout
        key = {"headers": {"Authorization": "Bearer k"}}
        server.call("/api/copy", {"source": "base", "destination": "served"}, 400, **key)
        server.call("/api/copy", {"source": "served", "destination": "kept"}, **key)
    assert "kept:latest" in lathe("list").stdout


# ---- The terminal chat ----


def test_a_chat_is_set_shown_saved_and_loaded(lathe, create, tmp_path):
    create("FROM base\nPARAMETER num_predict 12\nPARAMETER temperature 2")
    flags = ["--temperature", 0, "-n", 12, "--system", "Say\narr."]
    expected = lathe("run", "base", "one\ntwo", *flags).stdout.splitlines()
    with chat("m", "--threads", "1") as terminal:
        assert "must be a number" in say(terminal, "/set parameter temperature hot")[0]
        say(terminal, "/set parameter temperature 0")
        say(terminal, '/set parameter stop "a b c" zzz')
        say(terminal, '/set system """Say\rarr."""')
        assert say(terminal, '"""one\rtwo"""') == expected
        assert say(terminal, "/show system") == ["Say", "arr."]
        values = [line.split(maxsplit=1)[1] for line in say(terminal, "/show parameters")]
        assert values == ["12", "0", '"a b c"', '"zzz"']
        say(terminal, "/save kept")
        following = say(terminal, "/etc/hosts is a file")
        say(terminal, "/set parameter num_ctx 64")
        assert "64" in say(terminal, "x" * 200)[0]
        assert "absent" in say(terminal, "/load absent")[0]
        assert say(terminal, "/load kept")[1:4] == [">>> one", "two", expected[0]]
        assert say(terminal, "/etc/hosts is a file") == following
        say(terminal, "/save kept")
        assert "MESSAGE user /etc/hosts is a file" in say(terminal, "/show modelfile")
        say(terminal, "/load base")
        say(terminal, "/set parameter num_predict 1")
        say(terminal, "/set format json")
        assert say(terminal, "Hi")[0].startswith("{")
        assert "/save NAME" in "".join(say(terminal, "/?"))
    lathe("rm", "m")
    assert len(stored_files(tmp_path)) == 2
    # A saved chat that fills the context gives way, oldest turn first.
    assert "dropped the oldest" in lathe("run", "kept", "Hi", "--context", 96).stderr
