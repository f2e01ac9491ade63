"""Models share one budget of memory, and outlive the overwriting of their files."""

import importlib
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from byte_models import write_hollow_model, write_model
from conftest import BUILD, ROOT, full
from serving import chat_request, serve, user, wait_until
from tiny_models import make_model, save_model

SHIM = {"LATHE_CUDA_PLUGIN": BUILD / "liblathe-cuda-shim.so"}
NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
needs_linux = pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no shim and no /proc")


@pytest.fixture
def mixed_load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("mixed_load")


def saved_pair(folder, designs, **sizes):
    return [
        save_model(make_model(design, **NARROW | sizes), folder / name)
        for design, name in zip(designs, "ab", strict=True)
    ]


def loaded(server):
    return sorted(model["name"].split(":")[0] for model in server.json("/api/ps")["models"])


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


@pytest.fixture(scope="module")
def hungry(tmp_path_factory):
    """A token takes 32 KB of either's cache."""
    sizes = {"num_hidden_layers": 16, "head_dim": 256, "max_position_embeddings": 256}
    return saved_pair(tmp_path_factory.mktemp("hungry"), ["llama", "qwen3"], **sizes)


@needs_linux
@pytest.mark.parametrize("requests", [32, full(300)])
def test_a_mixed_load_of_two_models_under_a_cap_loses_no_request(hungry, mixed_load, requests):
    cap = 90
    with serve(*hungry, "--memory-mb", cap, "--device", "cpu") as server:
        load = mixed_load.Load(server.port, ["a", "b"], 96, 128, requests, clients=24)
        assert mixed_load.squeeze(load)
        work = load.mixed_work()
        replies = load.complete_all(work)
        assert server.metric("vllm:num_preemptions_total") > 0
        assert loaded(server) == ["a", "b"] and "unloaded" not in server.log()
        assert server.is_sanitized() or peak_bytes(server) < cap * 1e6
    with serve(*hungry, "--device", "cpu") as server:
        load = mixed_load.Load(server.port, ["a", "b"], 96, 128, requests, clients=24)
        expected = load.complete_all(work)
        assert server.metric("vllm:num_preemptions_total") == 0
        assert peak_bytes(server) > cap * 1e6
    assert [reply["choices"] for reply in replies] == [reply["choices"] for reply in expected]


def test_a_model_that_can_never_fit_unloads_nothing(tmp_path):
    small, large = write_model(tmp_path / "small"), write_hollow_model(tmp_path / "large", 10**9)
    flags = ["--max-loaded", 1, "--memory-mb", 300, "--device", "cpu"]
    with serve(small, large, *flags) as server:
        refused = server.send(*chat_request("openai", "large", user("Hi"), False)).getresponse()
        assert refused.status >= 500 and b"MB of memory" in refused.read()
        assert loaded(server) == ["small"] and "unloaded" not in server.log()


def test_models_that_do_not_fit_together_take_turns(hungry):
    with serve(*hungry, "--memory-mb", 47, "--device", "cpu") as server:
        for name in "aba":
            server.complete([30] * 250, model=name, max_tokens=2)
            assert loaded(server) == [name]


def test_a_long_prompt_takes_an_idle_models_memory_but_not_a_busy_ones(tmp_path):
    """A token takes 1 KB. The first model has room for its context until the second comes."""
    long = save_model(make_model("llama", max_position_embeddings=100_000), tmp_path / "long")
    sizes = {"intermediate_size": 8192, "max_position_embeddings": 16384}
    large = save_model(make_model("llama", **sizes), tmp_path / "large")
    with serve(long, large, "--memory-mb", 265, "--device", "cpu") as server:
        assert "context of 100000 tokens" in server.log() and loaded(server) == ["large", "long"]
        endless = {"model": "large", "prompt": "Hi", "max_tokens": 16000, "ignore_eos": True}
        busy = server.send("/v1/completions", endless)
        server.wait_for_metric("vllm:num_requests_running", 1)
        body = {"model": "long", "prompt": [[30] * 99_000] * 2, "max_tokens": 1}
        assert "other models" in server.call("/v1/completions", body, status=503).text
        busy.close()
        server.wait_until_idle()
        waiting = server.send("/v1/completions", body)
        wait_until(lambda: server.metric("lathe:kv_blocks_in_use") > 3000, "the prompt to start")
        assert loaded(server) == ["long"]
        waiting.close()


def test_a_model_that_cannot_fit_with_its_draft_unloads_nothing(tmp_path):
    small, large = write_model(tmp_path / "small"), write_model(tmp_path / "large")
    draft = write_model(tmp_path / "draft")
    flags = ["--max-loaded", 1, "--memory-mb", 300, "--device", "cpu", "--draft", draft]
    with serve(small, large, *flags) as server:
        write_hollow_model(tmp_path / "hollow", 10**9).replace(draft)
        refused = server.send(*chat_request("openai", "large", user("Hi"), False)).getresponse()
        assert refused.status >= 500 and b"MB of memory" in refused.read()
        assert loaded(server) == ["small"] and "unloaded" not in server.log()


def test_a_small_models_windows_take_an_eighth_of_memory(tmp_path):
    sizes = {"sliding_window": 2048, "max_position_embeddings": 4096, "head_dim": 256}
    folder = save_model(make_model("mistral", **sizes), tmp_path)
    with serve(folder, "--memory-mb", 1000, "--device", "cpu") as server:
        windows = re.search(r"sequences take up to (\d+) MB", server.log())
        assert 50 < int(windows[1]) < 1000 / 8


# ---- A GPU ----


@pytest.fixture(scope="module")
def slight(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "head_dim": 256, "max_position_embeddings": 128}
    return saved_pair(tmp_path_factory.mktemp("slight"), ["llama", "qwen3"], **sizes)


@needs_linux
def test_a_gpus_first_model_leaves_room_for_the_next(slight):
    """Either's cache could fill this GPU."""
    with serve(*slight, env=SHIM | {"LATHE_SHIM_MEGABYTES": 900}) as server:
        assert server.log().count("on cuda (host shim) in") == 2
        assert "CPU" not in server.log() and loaded(server) == ["a", "b"]


@needs_linux
def test_a_gpus_model_leaves_its_file_out_of_memory(tmp_path):
    folder = save_model(make_model("llama", **NARROW | {"intermediate_size": 16384}), tmp_path)
    with serve(folder, "--device", "cuda", env=SHIM) as server:
        server.json("/tokenize", {"prompt": "Hi"})
        regions = Path(f"/proc/{server.process.pid}/smaps").read_text()
        resident = re.search(r"model\.safetensors\n.*?Rss:\s*(\d+)", regions, re.DOTALL)
        assert 1024 * int(resident[1]) < (folder / "model.safetensors").stat().st_size / 4


@needs_linux
@pytest.mark.full
def test_a_mixed_load_on_a_gpu_under_a_cap_loses_no_request(slight, mixed_load, lathe):
    command = ["run", slight[0], "Hi", "--device", "cuda", "--gpu-memory-mb", 270]
    refused = lathe(*command, env={name: str(path) for name, path in SHIM.items()}, status=1)
    needs = re.search(r"needs (\d+) MB for weights and (\d+) MB", refused.stderr)
    margin = round(2**28 / 1e6)
    cap = 2 * (int(needs[1]) + int(needs[2])) - margin + 6
    with serve(*slight, "--device", "cuda", "--gpu-memory-mb", cap, env=SHIM) as server:
        load = mixed_load.Load(server.port, ["a", "b"], 120, 4, 64, clients=32)
        assert mixed_load.squeeze(load)
        load.complete_all(load.mixed_work())
        assert loaded(server) == ["a", "b"] and "unloaded" not in server.log()


@needs_linux
@pytest.mark.parametrize("grows", [1, 0])
def test_a_gpu_that_refuses_memory_gets_a_smaller_cache(slight, grows):
    def reply(machine):
        with serve(slight[0], "--device", "cuda", env=SHIM | machine) as server:
            return server.complete("Hi", max_tokens=3), server.log()

    crowded = {"LATHE_SHIM_MEGABYTES": 2000, "LATHE_SHIM_HIDDEN_MEGABYTES": 1500}
    text, log = reply(crowded | {"LATHE_CUDA_GROW": grows})
    assert text == reply({})[0]
    assert ("trying with less" in log) == (not grows)


# ---- Files that are overwritten in place ----


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two models of one size, whose tables and experts differ."""
    model = make_model("qwen3_moe", **NARROW)
    old = save_model(model, tmp_path_factory.mktemp("old"))
    for parameter in model.parameters():
        parameter.data = parameter.data.flip(0)
    return old, save_model(model, tmp_path_factory.mktemp("new"))


@pytest.mark.parametrize("suffix", ["", ".gguf", full(".apr")])
def test_an_overwritten_model_is_loaded_again(versions, lathe, tmp_path, suffix):
    paths = [tmp_path / f"{name}{suffix}" for name in ["old", "new"]]
    for folder, path in zip(versions, paths, strict=True):
        lathe("convert", folder, path)
    old, new = (path if suffix else path / "model.safetensors" for path in paths)
    with serve(paths[1]) as server:
        expected = server.complete("Hello")
    with serve(paths[0]) as server:
        before, original = server.complete("Hello"), old.read_bytes()
        assert before != expected
        old.write_bytes(new.read_bytes())
        assert server.complete("Hello") == expected
        os.truncate(old, 0)
        assert server.send("/v1/completions", {"prompt": "Hello"}).getresponse().status >= 400
        old.write_bytes(original)
        assert server.complete("Hello") == before


def test_a_file_that_is_renamed_over_goes_on_serving(versions, tmp_path):
    folder = shutil.copytree(versions[0], tmp_path / "model")
    with serve(folder) as server:
        before = server.complete("Hello")
        newer = Path(shutil.copy(versions[1] / "model.safetensors", tmp_path))
        newer.replace(folder / "model.safetensors")
        assert server.complete("Hello") == before and "overwritten" not in server.log()


@pytest.mark.parametrize("change", ["emptied", "rewritten"])
@pytest.mark.parametrize("experts", ["in memory", "in their file"])
def test_a_reply_ends_with_an_error_when_its_file_changes(tmp_path, experts, change):
    sizes = {"moe_intermediate_size": 1024, "num_experts": 64, "max_position_embeddings": 16384}
    folder = save_model(make_model("qwen3_moe", **NARROW | sizes), tmp_path)
    flags = ["--memory-mb", 50] if experts == "in their file" else []
    with serve(folder, "--device", "cpu", *flags) as server:
        assert ("read from the file" in server.log()) == bool(flags)
        body = {"prompt": "Hello", "max_tokens": 16000, "ignore_eos": True}
        running = server.send("/v1/completions", body)
        wait_until(lambda: server.metric("lathe:kv_blocks_in_use") > 0, "the reply to start")
        with (folder / "model.safetensors").open("r+b") as file:
            if change == "emptied":
                file.truncate(0)
            else:
                file.seek(-4096, os.SEEK_END)
                file.write(bytes(4096))
        response = running.getresponse()
        assert response.status >= 500 and b"overwritten" in response.read()
        server.call("/health")
