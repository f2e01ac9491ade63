"""Prefixes outlive the server that made them. The unit tests have the bookkeeping's cases."""

import importlib
import os
import platform
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from byte_models import write_model
from conftest import BUILD, full, one_line
from serving import serve, wait_until

SHIM = {"LATHE_CUDA_PLUGIN": BUILD / "liblathe-cuda-shim.so"}
CPU = ("--device", "cpu")
CUDA = ("--device", "cuda", "--context", 512, "--max-running", 2)
DESIGNS = ["gemma4_text-small", "qwen3_5_text", "nemotron_h", "lfm2"]


def text(seed, length=200):
    return random.Random(seed).choices(range(33, 127), k=length)


def ask(server, prompt, **fields):
    """The cached tokens, and the reply with its log-probabilities."""
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 4, "logprobs": 2} | fields
    reply = server.json("/v1/completions", body)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def entries(folder):
    return list(folder.glob("lathe-prefixes/" + "?" * 64))


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.gguf", context=1024)


def tiny(design, folder):
    models = importlib.import_module("tiny_models")  # slow, and only for the long forms
    return models.save_model(models.make_model(design), folder)


def check_restart(folder, *command, length=200):
    prompt = text(1, length)
    with serve(*command, "--cache-dir", folder, env=SHIM) as server:
        cached, computed = ask(server, prompt)
        assert cached == 0
        _, from_memory = ask(server, prompt)
    with serve(*command, "--cache-dir", folder, env=SHIM) as server:
        cached, restored = ask(server, prompt)
        assert cached >= length - 32 and server.metric("lathe:disk_cache_errors_total") == 0
    return computed, from_memory, restored


def test_a_prompt_comes_back_after_a_restart(model, tmp_path):
    computed, _, restored = check_restart(tmp_path / "new/cache", model, *CPU)
    assert restored == computed
    made = [tmp_path / "new", *(tmp_path / "new").rglob("*")]
    assert not any(path.stat().st_mode & 0o077 for path in made)


@pytest.mark.full
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_every_kind_of_cache_comes_back_to_the_bit(design, kv_type, tmp_path):
    path = tiny(design, tmp_path / "model")
    computed, _, restored = check_restart(tmp_path, path, *CPU, "--kv-type", kv_type)
    assert restored == computed


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no shim")
@pytest.mark.parametrize(
    ("design", "on_cpu"), [(None, 0), full("qwen3_5_text", 0), full("gemma4_text-dense", 1)]
)
def test_a_gpus_cache_comes_back(design, on_cpu, model, tmp_path):
    path = tiny(design, tmp_path / "model") if design else model
    # One token past whole blocks, so that memory and the disk resume at the same place.
    _, from_memory, restored = check_restart(
        tmp_path, path, *CUDA, "--cpu-layers", on_cpu, length=65
    )
    assert restored == from_memory


def test_other_weights_or_settings_find_nothing(model, tmp_path):
    def cached(*options, env=None):
        with serve(model, *CPU, "--cache-dir", tmp_path, *options, env=env) as server:
            return ask(server, text(1))[0]

    assert cached() == 0
    assert cached("--kv-type", "q8") == 0
    if platform.machine() == "x86_64":
        assert cached(env={"LATHE_CPU": "plain"}) == 0
    assert cached("--threads", 2) == 192
    before = model.stat()
    model.write_bytes(write_model(tmp_path / "other.gguf", seed=1, context=1024).read_bytes())
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert model.stat().st_size == before.st_size and cached() == 0


def test_users_stay_apart_after_a_kill(model, tmp_path):
    with serve(model, *CPU, "--cache-dir", tmp_path) as server:
        _, computed = ask(server, text(1), user="ann")
        wait_until(lambda: len(entries(tmp_path)) >= 6, "the prompt to be saved")
        server.kill()
    (tmp_path / "lathe-prefixes/incoming").write_bytes(b"half an entry")
    with serve(model, *CPU, "--cache-dir", tmp_path) as server:
        assert ask(server, text(1), user="bob") == (0, computed)
        assert ask(server, text(1), user="ann", cache_salt="x") == (0, computed)
        cached, restored = ask(server, text(1), user="ann")
        assert cached >= 160 and restored == computed


def test_two_servers_share_a_folder_and_its_limit(model, tmp_path):
    command = (model, *CPU, "--cache-dir", tmp_path, "--cache-dir-mb", 1)
    prompts = [text(seed, 500) for seed in range(12)]

    def run(order):
        with serve(*command) as server:
            return {index: ask(server, prompts[index])[1] for index in order}

    with ThreadPoolExecutor() as pool:
        forwards, backwards = pool.map(run, [range(12), range(11, -1, -1)])
    assert forwards == backwards
    assert 0.5e6 < sum(path.stat().st_size for path in entries(tmp_path)) <= 1e6


def test_run_saves_its_prompt_and_refuses_a_bad_folder(lathe, model, tmp_path):
    command = ("run", model, "x" * 300, *CPU, "--max-tokens", "2", "--cache-dir")
    lathe(*command, tmp_path)
    assert len(entries(tmp_path)) >= 9
    (tmp_path / "lathe-prefixes").chmod(0o755)
    assert "open to other users" in one_line(lathe(*command, tmp_path, status=1))
    assert "Not a directory" in one_line(lathe(*command, model, status=1))


def test_the_choices_of_one_request_share_their_context(model):
    body = {"prompt": [[*text(1), last, 40] for last in range(50, 54)], "echo": True}
    body |= {"logprobs": 1, "max_tokens": 0}
    with serve(model, *CPU) as server:
        together = server.json("/v1/completions", body)
        assert together["usage"]["prompt_tokens_details"]["cached_tokens"] > 3 * (200 - 32)
        for index, prompt in enumerate(body["prompt"]):
            alone = server.json("/v1/completions", body | {"prompt": prompt, "user": str(index)})
            assert alone["choices"][0]["logprobs"] == together["choices"][index]["logprobs"]
