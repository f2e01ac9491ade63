"""pull, list and rm, against a mock of the Hugging Face hub and of Ollama's registry."""

import functools
import json
import os
import resource
import shutil
import subprocess
from pathlib import Path

import gguf
import pexpect
import pytest
from byte_models import write_model
from conftest import BUILD, one_line
from mock_hub import commit_of, git_digest, install, mock_hub, ollama_model, sha256, tree_entry
from serving import PATIENCE, wait_until
from tiny_folder import write_folder

GREEDY = ["Hello", "--temperature", 0, "-n", 12, "--threads", 1]
HALF = 100_000


@pytest.fixture
def hub(tmp_path, tmp_path_factory, monkeypatch):
    """The mock, and a new user whose every setting points at it."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_", "XDG_")) or name == "LATHE_HOME":
            monkeypatch.delenv(name)
    with mock_hub() as mock:
        mock.home = tmp_path / "home of Zoë"
        mock.store = mock.home / ".local/share/lathe/v1"
        mock.ollama = mock.home / ".ollama/models"
        mock.scratch = tmp_path_factory.mktemp("scratch")
        mock.home.mkdir()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HOME", str(mock.home))
        monkeypatch.setenv("OLLAMA_MODELS", str(mock.ollama))
        monkeypatch.setenv("HF_ENDPOINT", mock.url + "/")
        monkeypatch.setenv("LATHE_OLLAMA_REGISTRY", mock.url)
        monkeypatch.setenv("TMPDIR", str(mock.scratch))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield mock


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("hub") / "tiny.gguf")


@pytest.fixture
def weights(hub, model):
    """Published as acme/tiny."""
    hub.publish("acme/tiny", {"tiny-Q4_K_M.gguf": model.read_bytes()})
    return model.read_bytes()


def listed(lathe):
    return [line.split()[0] for line in lathe("list").stdout.splitlines()[1:]]


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def start_pull(name, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([BUILD / "lathe", "pull", name], **pipes, **options)


def start_stalled_pull(hub):
    hub.cuts = [HALF]
    pull = start_pull("acme/tiny")
    wait_until(
        lambda: any(path.stat().st_size == HALF for path in hub.store.rglob("*.partial")),
        "part of the file",
    )
    return pull


def kill_pull_halfway(hub):
    with start_stalled_pull(hub) as pull:
        pull.kill()


# ---- Hugging Face ----


@pytest.mark.parametrize("sharded", [False, True])
def test_run_pulls_only_the_files_needed(lathe, hub, tmp_path, sharded):
    files = write_folder(tmp_path / "folder", sharded=sharded)
    settings = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]
    files |= dict.fromkeys(settings, b'{"quant_method": "fp8"}')
    extras = ["README.md", "consolidated.safetensors", "onnx/model.onnx", "model-Q4_K_M.gguf"]
    hub.publish("Acme/Tiny", dict.fromkeys(extras, b"extra") | files)
    assert lathe("run", "acme/tiny", *GREEDY).stdout == lathe("run", "folder", *GREEDY).stdout
    assert set(hub.files_asked) == set(files)
    assert listed(lathe) == ["Acme/Tiny"]

    hub.authorizations.clear()
    lathe("run", "https://huggingface.co/Acme/Tiny", *GREEDY)
    assert not hub.authorizations, "a stored model needs no network"
    lathe("rm", "Acme/Tiny")
    assert not listed(lathe) and not any((hub.store / "models").iterdir())
    assert "no stored model" in one_line(lathe("rm", "Acme/Tiny", status=1))


QUANTISATIONS = ["mmproj-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.q4_k_m.gguf", "m-Q6_K_L.gguf"]
QUANTISATIONS += ["large ones/mm-Q6_K.gguf", "m-BF16.gguf", "m-long-F16.gguf", "m-Q8_0.gguf"]
QUANTISATIONS += ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("", "m.q4_k_m.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":q6_k", "large ones/mm-Q6_K.gguf"),
        (":F16", "m-long-F16.gguf"),
        (":Q8_0", "m-Q8_0.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_a_tag_picks_one_file(lathe, hub, tag, file):
    hub.publish("acme/m", {name: name.encode() for name in QUANTISATIONS})
    lathe("pull", "--force", f"acme/m{tag}")
    assert hub.files_asked == [file]
    assert listed(lathe) == [f"acme/m{tag or ':Q4_K_M'}"]
    lathe("rm", f"acme/m{tag}")
    assert not listed(lathe)


def test_a_missing_tag_lists_the_others_and_a_lone_file_needs_none(lathe, hub):
    hub.publish("acme/two", {"m-Q8_0.gguf": b"1", "m-Q5_K_M.gguf": b"2"})
    assert "no Q4_K_M file; add one of its tags: Q8_0, Q5_K_M" in one_line(
        lathe("pull", "acme/two", status=1)
    )
    hub.publish("acme/one", {"m-Q8_0.gguf": b"1", "mmproj-F16.gguf": b"2"})
    lathe("pull", "--force", "acme/one")
    assert hub.files_asked == ["m-Q8_0.gguf"]
    hub.publish("acme/old", {"config.json": b"{}", "pytorch_model.bin": b"3"})
    assert "neither model.safetensors nor GGUF" in one_line(lathe("pull", "acme/old", status=1))


def test_numbered_parts_run_as_they_are(lathe, hub, model, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf, "GGUFWriter", functools.partial(gguf.GGUFWriter, split_max_tensors=8))
    write_model(tmp_path / "m-Q4_K_M.gguf")
    parts = {f"Q4_K_M/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    assert len(parts) == 3
    hub.publish("acme/split", parts)
    assert lathe("run", "acme/split", *GREEDY).stdout == lathe("run", model, *GREEDY).stdout

    missing = "m-Q4_K_M-00002-of-00003.gguf"
    del parts[f"Q4_K_M/{missing}"]
    hub.publish("acme/holed", parts)
    assert missing in one_line(lathe("pull", "acme/holed", status=1))
    assert listed(lathe) == ["acme/split:Q4_K_M"]
    (tmp_path / missing).unlink()
    assert missing in one_line(lathe("run", "m-Q4_K_M-00001-of-00003.gguf", "Hi", status=1))


@pytest.mark.parametrize("trouble", [None, "no ranges", "damaged on disk"])
def test_a_killed_download_resumes(lathe, hub, weights, trouble):
    kill_pull_halfway(hub)
    assert not listed(lathe)
    assert "stored model" in one_line(lathe("tokenize", "acme/tiny", status=1))
    hub.honours_ranges = trouble != "no ranges"
    if trouble == "damaged on disk":
        next(hub.store.rglob("*.partial")).write_bytes(bytes(HALF))
    lathe("pull", "acme/tiny")
    again = [0] if trouble == "damaged on disk" else []
    assert [offset for _, offset in hub.downloads] == [0, HALF, *again]
    assert next(hub.store.rglob("*.gguf")).read_bytes() == weights
    assert not list(hub.store.rglob("*.partial"))


def test_rm_clears_an_unfinished_download(lathe, hub, weights):
    kill_pull_halfway(hub)
    lathe("rm", "acme/tiny")
    assert not files_under(hub.store / "models")


def test_passing_faults_are_retried(lathe, hub, weights):
    hub.canned, hub.cuts = [(503,)], [1000, HALF]
    hub.hang_up.set()
    lathe("pull", "acme/tiny")
    assert [offset for _, offset in hub.downloads] == [0, 1000, HALF]
    assert next(hub.store.rglob("*.gguf")).read_bytes() == weights


def test_two_pulls_at_once_share_one_download(lathe, hub, weights):
    with start_stalled_pull(hub) as first, start_pull("acme/tiny:q4_k_m") as second:
        assert "waiting for another pull" in second.stderr.readline()
        assert "being pulled" in one_line(lathe("rm", "acme/tiny", status=1))
        hub.hang_up.set()
        assert first.wait(PATIENCE) == second.wait(PATIENCE) == 0
    assert [offset for _, offset in hub.downloads] == [0, HALF]
    assert next(hub.store.rglob("*.gguf")).read_bytes() == weights


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", bytes.upper, "does not match its digest"),
        ("model.safetensors", bytes.upper, "does not match its digest"),
        ("model.safetensors", lambda data: data + b"more", "is longer than"),
    ],
)
def test_a_wrong_file_is_discarded(lathe, hub, tmp_path, file, change, cause):
    files = write_folder(tmp_path / "folder")
    hub.publish("acme/tiny", files)
    hub.blobs[sha256(files[file])] = hub.blobs[git_digest(files[file])] = change(files[file])
    assert f"{file} {cause}" in one_line(lathe("pull", "--force", "acme/tiny", status=1))
    assert not listed(lathe) and not list(hub.store.rglob("*.partial"))


def test_an_update_replaces_the_model_only_when_whole(lathe, hub, tmp_path):
    hub.publish("acme/tiny", write_folder(tmp_path / "folder"))
    lathe("pull", "acme/tiny")
    newer = write_folder(tmp_path / "folder", max_position_embeddings=256)
    hub.publish("acme/tiny", newer)
    hub.blobs[git_digest(newer["config.json"])] = b"wrong"
    lathe("pull", "acme/tiny", status=1)
    assert json.loads(lathe("inspect", "acme/tiny", "--json").stdout)["context"] == 512

    hub.publish("acme/tiny", newer)
    hub.files_asked.clear()
    lathe("pull", "acme/tiny")
    assert json.loads(lathe("inspect", "acme/tiny", "--json").stdout)["context"] == 256
    assert hub.files_asked == ["config.json"]
    assert len(list(hub.store.rglob("model.safetensors"))) == 1


@pytest.mark.parametrize("victim", ["*.gguf", "manifest.json"])
def test_pulling_again_mends_a_damaged_model(lathe, hub, weights, victim):
    lathe("pull", "acme/tiny")
    before = files_under(hub.store)
    path = next(hub.store.rglob(victim))
    path.write_bytes(path.read_bytes()[::-1])
    lathe("pull", "acme/tiny")
    assert files_under(hub.store) == before


@pytest.mark.parametrize(
    ("variable", "below"),
    [("HOME", ".cache/huggingface/hub"), ("HF_HOME", "hub"), ("HF_HUB_CACHE", "")],
)
def test_the_hugging_face_cache_is_reused(lathe, hub, tmp_path, monkeypatch, variable, below):
    files = write_folder(tmp_path / "folder")
    hub.publish("Acme/Tiny", files)
    monkeypatch.setenv(variable, str(tmp_path / "elsewhere"))
    blobs = tmp_path / "elsewhere" / below / "models--Acme--Tiny/blobs"
    blobs.mkdir(parents=True)
    (blobs / sha256(files["model.safetensors"])).write_bytes(files["model.safetensors"])
    (blobs / git_digest(files["tokenizer.json"])).write_bytes(files["tokenizer.json"])
    (blobs / git_digest(files["config.json"])).write_bytes(files["config.json"].upper())
    before = files_under(blobs)
    lathe("pull", "acme/tiny")
    assert sorted(hub.files_asked) == ["config.json", "tokenizer_config.json"]
    assert files_under(blobs) == before
    shutil.rmtree(blobs)
    lathe("inspect", "acme/tiny")


def fill_client_cache(hub, name, files):
    """Lays the files out as Hugging Face's client does. Returns the folder of their links."""
    folder = hub.home / f".cache/huggingface/hub/models--{name.replace('/', '--')}"
    snapshot = folder / "snapshots" / git_digest(b"commit")
    contents = {"refs/main": snapshot.name.encode()}
    for path, data in files.items():
        entry = tree_entry(path, data)
        blob = f"blobs/{entry.get('lfs', entry)['oid']}"
        contents[blob] = data
        link = snapshot / path
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(folder / blob, link.parent))
    for path, data in contents.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_bytes(data)
    return snapshot


@pytest.mark.parametrize("sharded", [False, True])
def test_offline_names_come_from_the_cache(lathe, hub, model, tmp_path, monkeypatch, sharded):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    files = write_folder(tmp_path / "folder", sharded=sharded)
    snapshot = fill_client_cache(hub, "Acme/Tiny", files | {"q8/m-Q8_0.gguf": model.read_bytes()})
    assert lathe("run", "acme/tiny", *GREEDY).stdout == lathe("run", "folder", *GREEDY).stdout
    lathe("pull", "acme/tiny:Q8_0")
    assert listed(lathe) == ["Acme/Tiny", "Acme/Tiny:Q8_0"]
    lathe("rm", "acme/tiny", "acme/tiny:Q8_0")

    (snapshot / "config.json").write_bytes(files["config.json"].upper())
    assert "config.json is damaged" in one_line(lathe("pull", "acme/tiny", status=1))
    (snapshot / "tokenizer.json").resolve().unlink()
    message = one_line(lathe("pull", "acme/tiny", status=1))
    assert "HF_HUB_OFFLINE" in message and "lacks tokenizer.json" in message
    assert not hub.authorizations and not listed(lathe)


@pytest.mark.parametrize(
    ("page", "file"),
    [
        ("/", "m-Q4_K_M.gguf"),
        ("/tree/main", "m-Q4_K_M.gguf"),
        ("/blob/main/q8/m-Q8_0.gguf", "q8/m-Q8_0.gguf"),
        ("/resolve/main/q8/m-Q8_0.gguf?download=true", "q8/m-Q8_0.gguf"),
        (":m-Q8_0.gguf", "q8/m-Q8_0.gguf"),
    ],
)
def test_a_pasted_address(lathe, hub, model, page, file):
    hub.publish("acme/m", dict.fromkeys(["m-Q4_K_M.gguf", "q8/m-Q8_0.gguf"], model.read_bytes()))
    lathe("run", f"https://huggingface.co/acme/m{page}", *GREEDY)
    assert hub.files_asked == [file]


@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        ("acme/tiny@v2", "acme/tiny@v2:Q4_K_M"),
        ("acme/tiny@v2:q4_k_m", "acme/tiny@v2:q4_k_m"),
        ("hf.co/acme/tiny:Q4_K_M@refs/pr/1", "acme/tiny@refs/pr/1:Q4_K_M"),
        ("https://huggingface.co/acme/tiny/tree/refs%2Fpr%2F1", "acme/tiny@refs/pr/1:Q4_K_M"),
        ("https://huggingface.co/acme/tiny/blob/v2/Q4_K_M.gguf", "acme/tiny@v2:Q4_K_M.gguf"),
        ("acme/tiny@{}", "acme/tiny@{}:Q4_K_M"),
    ],
)
def test_a_revision_is_stored_beside_main(lathe, hub, weights, tmp_path, name, spelled):
    other = write_model(tmp_path / "other.gguf", seed=1)
    for revision in ["v2", "refs/pr/1"]:
        hub.publish("acme/tiny", {"Q4_K_M.gguf": other.read_bytes()}, revision)
    commit = commit_of(hub.revisions["acme/tiny"]["v2"])
    name, spelled = name.format(commit), spelled.format(commit)
    main = lathe("run", "acme/tiny@main", *GREEDY).stdout
    assert lathe("run", name, *GREEDY).stdout == lathe("run", other, *GREEDY).stdout != main
    assert listed(lathe) == ["acme/tiny:Q4_K_M", spelled]
    lathe("rm", spelled)
    assert lathe("run", "acme/tiny", *GREEDY).stdout == main and len(hub.downloads) == 2


def test_wrong_revisions(lathe, hub, weights):
    assert "has no branch, tag or commit v9" in one_line(lathe("pull", "acme/tiny@v9", status=1))
    folder = "https://huggingface.co/acme/tiny/tree/main/q8"
    for name in ["a/b@", "a/b@../c", "a/b@c@d", "a/b:x@c:y", "a/b@c?d", "llama3@v2", folder]:
        assert "not a model name" in one_line(lathe("pull", name, status=1))


def test_a_separate_template_for_tools_is_pulled(lathe, hub, tmp_path):
    templates = {"chat_template.jinja": b"a", "additional_chat_templates/tool_use.jinja": b"b"}
    hub.publish("acme/tiny", write_folder(tmp_path / "folder") | templates)
    lathe("pull", "acme/tiny")
    variables = json.dumps({"messages": [], "tools": [{"type": "function"}]})
    assert lathe("template", "acme/tiny", stdin=variables).stdout == "b"


def test_the_server_that_failed_is_named(lathe, hub, weights):
    hub.storage.shutdown()
    hub.storage.server_close()
    message = one_line(lathe("pull", "acme/tiny", status=1, env={"LATHE_PULL_RETRIES": "1"}))
    assert f"cannot reach http://127.0.0.1:{hub.storage.server_port}: " in message


@pytest.mark.parametrize("saved", [False, True])
def test_the_token_opens_a_gate_and_goes_to_no_other_server(lathe, hub, weights, saved):
    hub.token = "hf_secret"
    message = one_line(lathe("pull", "acme/tiny", status=1))
    assert "acme/tiny is gated" in message and "HF_TOKEN" in message and not listed(lathe)
    if saved:
        (hub.home / ".cache/huggingface").mkdir(parents=True)
        (hub.home / ".cache/huggingface/token").write_text("hf_secret\r\n")
    env = {} if saved else {"HF_TOKEN": "hf_secret"}
    lathe("pull", "acme/tiny", env=env)
    assert {token for server, token in hub.authorizations if server is hub.storage} == {None}

    hub.publish_ollama("library/tiny:latest", weights)
    hub.authorizations.clear()
    lathe("pull", "tiny", env=env)
    assert {token for _, token in hub.authorizations} == {None}


def test_hidden_digests_mean_a_gate(lathe, hub, weights):
    hub.trees["acme/tiny"][1]["lfs"]["oid"] = "*" * 64
    assert "is gated" in one_line(lathe("pull", "acme/tiny", status=1))


def test_misspelt_names_and_paths(lathe, hub):
    message = one_line(lathe("run", "acme/tinny", "Hi", status=1))
    assert "no file or folder" in message and "check the spelling" in message
    message = one_line(lathe("run", "lama3", "Hi", status=1))
    assert "no file or folder" in message and "has no model lama3:latest" in message
    hub.authorizations.clear()
    for path in ["./tiny", "models/tiny.gguf", "tiny.gguf", "/no/where", "a/b/c", "my model", "m/"]:
        assert f"{path}: No such file" in one_line(lathe("run", path, "Hi", status=1))
    for name in ["../up", "a/..", "a/b:../c", "a//b", "", "a/b:", "x" * 300]:
        assert "not a model name" in one_line(lathe("pull", name, status=1))
    assert "HF_HUB_OFFLINE" in one_line(lathe("pull", "a/b", status=1, env={"HF_HUB_OFFLINE": "1"}))
    assert not hub.authorizations and not any(hub.home.iterdir())


def test_a_proxy_page_in_place_of_the_hub(lathe, hub):
    hub.canned = [(200, b"<html>Please sign in</html>")]
    assert "did not answer with JSON" in one_line(lathe("pull", "acme/tiny", status=1))


def test_a_full_disk(lathe, hub, weights):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (HALF, HALF))

    with start_pull("acme/tiny", preexec_fn=limit_files) as pull:
        assert "free some space" in pull.stderr.read()
    assert pull.returncode == 1 and not listed(lathe)
    lathe("pull", "acme/tiny")
    assert [offset for _, offset in hub.downloads] == [0, HALF]

    hub.publish("acme/huge", {"huge-Q4_K_M.gguf": b"huge"})
    hub.trees["acme/huge"][1]["lfs"]["size"] = shutil.disk_usage(hub.home).total + 1
    assert "GB free" in one_line(lathe("pull", "--force", "acme/huge", status=1))
    assert len(hub.downloads) == 2


@pytest.mark.parametrize(("variable", "below"), [("LATHE_HOME", ""), ("XDG_DATA_HOME", "lathe")])
def test_where_the_store_is(lathe, hub, weights, tmp_path, variable, below):
    lathe("pull", "acme/tiny", env={variable: str(tmp_path / "data")})
    assert list((tmp_path / "data" / below / "v1").rglob("*.gguf")) and not listed(lathe)


def test_a_terminal_gets_a_progress_bar(hub, weights):
    hub.cuts = [HALF]
    with pexpect.spawn(str(BUILD / "lathe"), ["pull", "acme/tiny"], timeout=PATIENCE) as terminal:
        terminal.expect(rf"tiny-Q4_K_M.gguf +\[=+ +\] +{100 * HALF // len(weights)}%")
        hub.hang_up.set()
        terminal.expect("pulled acme/tiny:Q4_K_M")


@pytest.mark.parametrize("fault", ["digest", "file name", "shard name", "layer", "commit"])
def test_malformed_names_make_nothing(lathe, hub, weights, tmp_path, fault):
    name = "acme/tiny"
    if fault == "digest":
        hub.trees[name][1]["lfs"]["oid"] = "../" + "a" * 61
    elif fault == "file name":
        hub.trees[name][1]["path"] = "../tiny-Q4_K_M.gguf"
    elif fault == "shard name":
        index = json.dumps({"weight_map": {"w": "../../w.safetensors"}}).encode()
        files = dict.fromkeys(["config.json", "tokenizer.json", "../../w.safetensors"], b"{}")
        hub.publish(name, files | {"model.safetensors.index.json": index})
    elif fault == "layer":
        name = "tiny"
        hub.publish_ollama("library/tiny:latest", weights)["layers"][0]["digest"] = "sha256:../w"
    else:
        hub.canned = [(200, {"id": name, "sha": "../main"})]
    assert "refused" in one_line(lathe("pull", name, status=1))
    assert list(tmp_path.rglob("*")) == [hub.home]


# ---- Ollama ----

MODELFILE = {
    "system": "Talk like a “pirate”.",
    "params": json.dumps({"temperature": 0, "num_predict": 30, "repeat_penalty": 1.5}),
    "license": "MIT",
}
SAME_FLAGS = ["--system", MODELFILE["system"], "--temperature", 0, "-n", 30]
SAME_FLAGS += ["--repeat-penalty", 1.5]


def answer(lathe, *arguments, **options):
    return lathe("run", *arguments, "Hello", "--threads", 1, **options).stdout


@pytest.mark.parametrize(
    ("path", "name", "spelled"),
    [
        ("manifests/registry.ollama.ai/library/tiny/latest", "tiny", "tiny:latest"),
        ("manifests-v2/ollama.com/library/tiny/1B", "Tiny:1b", "tiny:1B"),
        ("manifests/registry.ollama.ai/me/tiny/v2", "me/tiny:v2", "ollama.com/me/tiny:v2"),
        ("manifests/hf.co/acme/tiny/Q8_0", "hf.co/acme/tiny:Q8_0", "acme/tiny:Q8_0"),
    ],
)
def test_ollama_models_run_in_place(lathe, hub, model, path, name, spelled):
    install(hub.ollama, path, *ollama_model(model.read_bytes(), **MODELFILE))
    before = files_under(hub.home)
    assert answer(lathe, name) == answer(lathe, model, *SAME_FLAGS)
    assert listed(lathe) == [spelled]
    assert "in Ollama's store, which lathe never changes" in one_line(lathe("rm", name, status=1))
    assert files_under(hub.home) == before and not hub.authorizations


def test_flags_beat_the_modelfile(lathe, hub, model):
    plain = answer(lathe, model, "--temperature", 0, "-n", 30)
    parameters = {"temperature": 0, "num_predict": 30, "stop": [plain[10:14]], "num_ctx": 200}
    parts = ollama_model(model.read_bytes(), params=json.dumps(parameters | {"tfs_z": 2}))
    install(hub.ollama, "manifests/registry.ollama.ai/library/tiny/latest", *parts)
    env = {"OLLAMA_MODELS": ""}  # the default place
    assert answer(lathe, "tiny", env=env) == plain[: plain.index(plain[10:14])] + "\n"
    assert answer(lathe, "tiny", "--stop", "never", "-n", 20) == plain[:20] + "\n"
    too_long = lathe("run", "tiny", "x" * 300, status=1).stderr
    assert "200" in too_long and "tfs_z" in too_long


@pytest.mark.parametrize(
    ("parts", "variant"),
    [
        ({"weights": b"GGUF", "steering": "vectors"}, "steering"),
        ({"weights": None, "tensor": "one"}, "each tensor"),
        ({"weights": None}, "cloud"),
    ],
)
def test_ollama_variants_are_refused_by_name(lathe, hub, parts, variant):
    install(hub.ollama, "manifests/registry.ollama.ai/library/odd/latest", *ollama_model(**parts))
    hub.publish_ollama("library/odd:latest", **parts)
    for command in ["run", "pull"]:
        message = one_line(lathe(command, "odd", status=1))
        assert "odd:latest is in a variant that only Ollama reads" in message and variant in message
    assert not hub.store.exists() and sha256(b"GGUF") not in dict(hub.downloads)


def test_a_broken_ollama_model_hides_no_other(lathe, hub, model):
    library = Path("manifests/registry.ollama.ai/library")
    install(hub.ollama, library / "good/latest", *ollama_model(model.read_bytes()))
    install(hub.ollama, library / "gone/latest", *ollama_model(b"weights"))
    (hub.ollama / "blobs" / f"sha256-{sha256(b'weights')}").unlink()
    (hub.ollama / library / "good/garbled").write_text("{")
    assert listed(lathe) == ["good:latest"]
    assert "missing" in one_line(lathe("run", "gone", "Hi", status=1))
    assert "unusable" in one_line(lathe("run", "good:garbled", "Hi", status=1))


def test_pull_from_the_ollama_registry(lathe, hub, model):
    weights = model.read_bytes()
    hub.publish_ollama("library/tiny:1b", weights, projector="pictures", **MODELFILE)
    assert answer(lathe, "tiny:1b") == answer(lathe, model, *SAME_FLAGS)
    assert not hub.ollama.exists() and sha256(b"pictures") not in dict(hub.downloads)

    hub.publish_ollama("me/tiny:latest", weights)
    lathe("pull", "ollama.com/me/tiny")
    assert hub.downloads.count((sha256(weights), 0)) == 1, "two names share the weights"
    assert listed(lathe) == ["ollama.com/me/tiny:latest", "tiny:1b"]
    lathe("rm", "tiny:1b")
    assert answer(lathe, "me/tiny", *SAME_FLAGS) == answer(lathe, model, *SAME_FLAGS)


def test_a_manifest_list_gives_its_gguf_entry(lathe, hub, model):
    entries = []
    for runner, weights in [("mlx", b"1"), ("ollama", b"2"), ("llamacpp", model.read_bytes())]:
        child = json.dumps(hub.publish_ollama(runner, weights)).encode()
        hub.blobs[sha256(child)] = child
        entries.append({"digest": f"sha256:{sha256(child)}", "runner": runner})
    hub.manifests["library/tiny:latest"] = {
        "mediaType": "application/vnd.ollama.manifest.list.v2+json",
        "manifests": entries,
    }
    assert answer(lathe, "tiny", *SAME_FLAGS) == answer(lathe, model, *SAME_FLAGS)
