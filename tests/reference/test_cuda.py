"""The command on the CUDA back end, over the host shim; and the real plug-in without a driver."""

import ctypes
import importlib
import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from conftest import BUILD, ROOT
from serving import serve
from tiny_models import make_model, save_model, tokenizer, transformers_logits

SHIM = {"LATHE_CUDA_PLUGIN": str(BUILD / "liblathe-cuda-shim.so")}
PROMPT = "It was the first day of the year, and the river"
GREEDY = ["--raw", "--temperature", 0, "--repeat-penalty", 1, "-n", 8, PROMPT]
NARROW = {"hidden_size": 64, "intermediate_size": 96}


@pytest.fixture(scope="module")
def model():
    return make_model("qwen3", **NARROW, head_dim=32)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save_model(model, tmp_path_factory.mktemp("qwen3"))


def check_agreement(lathe, path, *options, env=None):
    result = lathe(
        "verify", path, "--device", "cuda", "--json", "--prompt", PROMPT * 2, *options,
        env=SHIM | (env or {}),
    )  # fmt: skip
    report = json.loads(result.stdout)
    assert report["agree"]
    assert report["device"] == "cuda (host shim)"
    assert report["values_compared"] > 0


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [("llama-3", torch.bfloat16), ("qwen2-yarn", torch.float16), ("qwen3", torch.float32)],
)
def test_verify_agrees_on_each_family(lathe, tmp_path, variant, dtype):
    check_agreement(lathe, save_model(make_model(variant, **NARROW).to(dtype), tmp_path))


def test_verify_agrees_with_an_int8_cache_on_a_large_gpu(lathe, folder):
    check_agreement(lathe, folder, "--kv-type", "q8", env={"LATHE_SHIM_MULTIPROCESSORS": "132"})


@pytest.mark.parametrize("graphs", ["1", "0"])
def test_run_says_what_transformers_does(lathe, model, folder, graphs):
    tokens = tokenizer().encode(PROMPT)
    for _ in range(8):
        tokens.append(int(transformers_logits(model, tokens)[-1].argmax()))
    result = lathe(
        "run", folder, "--device", "cuda", *GREEDY, env=SHIM | {"LATHE_CUDA_GRAPHS": graphs}
    )
    assert result.stdout.strip() == tokenizer().decode(tokens[-8:]).strip()


def test_a_seed_draws_the_same_text_as_on_the_cpu(lathe, folder):
    options = ["--raw", "-n", 8, "--seed", 5, "--temperature", 0.8, "--top-k", 30, "--top-p", 0.9]
    options += ["--repeat-penalty", 1.3, PROMPT]
    on_gpu = lathe("run", folder, "--device", "cuda", *options, env=SHIM).stdout
    assert on_gpu.strip()
    assert on_gpu == lathe("run", folder, "--device", "cpu", *options).stdout


@pytest.mark.parametrize("library", ["0", "1", "2"], ids=["missing", "sound", "without-kernels"])
def test_prompts_agree_whatever_cublaslt_offers(lathe, folder, library):
    env = {"LATHE_SHIM_BLAS": library, "LATHE_CUDA_TUNE": "blas_tokens=2"}
    check_agreement(lathe, folder, env=env)


# The second is a GPU that runs what the driver compiled from older code, which lacks the wait.
@pytest.mark.parametrize("older", [{"LATHE_SHIM_CAPABILITY": "75"}, {"LATHE_SHIM_BUILT_FOR": "75"}])
def test_verify_agrees_on_an_older_gpu(lathe, folder, older):
    check_agreement(lathe, folder, env=older)


COUNTED = SHIM | {"LATHE_SHIM_COUNTS": "1"}


def counts_in(log):
    """Of the model's own stream, which is the last to close."""
    pattern = r"shim: (\d+) kernels, (\d+) overlapping, (\d+) replays, (\d+) waits with work left"
    numbers = map(int, re.findall(pattern, log)[-1])
    return SimpleNamespace(
        **dict(zip(["kernels", "overlapping", "replays", "ahead"], numbers, strict=True))
    )


def count_bench(lathe, folder, *options, env=None):
    sizes = ["--prompt", 0, "--generate", 7, "--repeat", 1]  # two replies of 8 tokens: 16 steps
    result = lathe("bench", folder, "--device", "cuda", *sizes, *options, env=COUNTED | (env or {}))
    return counts_in(result.stderr)


def test_bench_replays_five_overlapping_kernels_a_layer_ahead_of_the_host(lathe, model, folder):
    counts = count_bench(lathe, folder)
    # Beside the layers: the embedding, the choice of rows, the head and two for sampling.
    assert counts.kernels == 16 * (5 * model.config.num_hidden_layers + 5)
    assert counts.overlapping == counts.kernels - 16 * 2  # all but those behind an upload
    assert (counts.replays, counts.ahead) == (15, 12)


def test_a_batch_takes_nine_kernels_a_layer(lathe, model, folder):
    """Each product's input is staged by a kernel of its own, the head's too."""
    counts = count_bench(lathe, folder, "--batch", 2)
    steps = counts.replays + 1
    assert counts.kernels == steps * (9 * model.config.num_hidden_layers + 6)


def test_each_of_those_can_be_turned_off(lathe, folder):
    switches = {"LATHE_CUDA_OVERLAP": "0", "LATHE_CUDA_RUN_AHEAD": "0"}
    counts = count_bench(lathe, folder, "--no-graphs", env=switches)
    assert (counts.overlapping, counts.replays, counts.ahead) == (0, 0, 0)
    assert count_bench(lathe, folder, env={"LATHE_CUDA_CAPABILITY": "89"}).overlapping == 0


def test_a_new_batch_size_takes_the_place_of_an_old_graph(lathe, folder):
    def replays(kept):
        tuned = {"LATHE_CUDA_TUNE": f"graphs_kept={kept}"}
        return count_bench(lathe, folder, "--batch", "1,2,1", env=tuned).replays

    assert 40 < replays(1) < replays(2)


def test_a_served_batch_runs_ahead_and_says_the_same(folder):
    """The replies cross from one block of the cache to the next, and are penalised."""
    request = {"prompt": [5] * 10, "n": 2, "max_tokens": 28, "seed": 3, "temperature": 1}
    request |= {"frequency_penalty": 1, "ignore_eos": True}
    replies = []
    for runs_ahead in (1, 0):
        settings = COUNTED | {"LATHE_CUDA_RUN_AHEAD": runs_ahead}
        with serve(folder, "--device", "cuda", "--no-lookup", env=settings) as server:
            replies.append(server.json("/v1/completions", request)["choices"])
            server.process.terminate()
            server.process.wait()
            assert (counts_in(server.log_path.read_text()).ahead >= 8) == bool(runs_ahead)
    assert replies[0] == replies[1]


def rehearse(tmp_path, *arguments, env=None):
    command = [sys.executable, ROOT / "bench/check_gpu.py", "--rehearse", "--rounds", 1]
    command += ["--build", BUILD, "--models", tmp_path, *arguments]
    return subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | (env or {}),
    )


def test_the_gpu_check_prints_its_table(tmp_path, llama_cpp):
    result = rehearse(tmp_path, "ops", "experts", "--llama-cpp", llama_cpp)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "passed: every op" in result.stdout
    assert len(re.findall(r"\| [\d.]+x \| [\d.]+x (met|MISSED) \|", result.stdout)) == 4


def test_the_gpu_check_times_nothing_on_a_faulty_gpu(tmp_path):
    result = rehearse(tmp_path, "ops", "dense", env={"LATHE_SHIM_SKIP_REPLAY": "2"})
    assert result.returncode == 1
    assert "not run: dense, as a check failed" in result.stdout


@pytest.mark.full
def test_the_whole_gpu_check(tmp_path, llama_cpp):
    result = rehearse(tmp_path, "--llama-cpp", llama_cpp)
    assert result.returncode == 0, result.stdout + result.stderr


# What the machine is like, what the message must hold, and whether --device auto mentions it.
FAULTS = [
    ({"LATHE_SHIM_DRIVER": "0"}, ["no NVIDIA driver"], False),
    ({"LATHE_SHIM_GPUS": "0"}, ["sees no GPU"], False),
    ({"LATHE_SHIM_DRIVER": "12040"}, ["12.4", "13.0", "update the driver"], True),
    ({"LATHE_SHIM_CAPABILITY": "61"}, ["6.1", "7.5"], True),
    ({"LATHE_CUDA_CAPABILITY": "8.6"}, ['"8.6"', "such as 86"], True),
    ({"LATHE_SHIM_MEGABYTES": "275"}, ["275 MB free", "MB for weights"], True),
    ({"LATHE_SHIM_SKIP_REPLAY": "2"}, ["failed its self-check"], True),
    ({"LATHE_SHIM_BLAS": "3"}, ["multiplying with cuBLASLt", "blas_tokens=0"], True),
    ({"LATHE_SHIM_BLAS": "4"}, ["self-check on F32 weights through cuBLASLt"], True),
]


@pytest.mark.parametrize(("machine", "phrases", "mentioned"), FAULTS)
def test_cuda_fails_and_auto_uses_the_cpu(lathe, folder, machine, phrases, mentioned):
    failed = lathe("run", folder, "--device", "cuda", *GREEDY, env=SHIM | machine, status=1)
    assert failed.stdout == ""
    assert all(phrase in failed.stderr for phrase in phrases), failed.stderr
    automatic = lathe("run", folder, *GREEDY, env=SHIM | machine)
    assert automatic.stdout == lathe("run", folder, "--device", "cpu", *GREEDY).stdout
    assert ("using the CPU" in automatic.stderr) == mentioned


def test_an_error_in_a_step_ends_the_reply_without_garbage(lathe, folder):
    command = ["run", folder, "--device", "cuda", *GREEDY]
    whole = lathe(*command, env=SHIM).stdout
    cut = lathe(*command, env=SHIM | {"LATHE_SHIM_FAIL_REPLAY": "4"}, status=1)
    assert "illegal memory access" in cut.stderr
    assert whole.startswith(cut.stdout.rstrip("\n\ufffd"))
    assert len(cut.stdout) < len(whole)


@pytest.mark.parametrize("refusal", ["1", "2"], ids=["no-memory", "spoilt"])
def test_steps_run_without_a_graph_that_cannot_be_made(lathe, folder, refusal):
    command = ["run", folder, "--device", "cuda", *GREEDY]
    no_graphs = SHIM | {"LATHE_SHIM_REFUSE_GRAPHS": refusal}
    assert lathe(*command, env=no_graphs).stdout == lathe(*command, env=SHIM).stdout


def test_one_conversation_takes_a_small_cache(lathe, folder):
    command = ["run", folder, "--device", "cuda", "--context", 100, "--verbose", *GREEDY]
    assert "context of 100 tokens; shared cache of 256 tokens" in lathe(*command, env=SHIM).stderr


def test_the_cache_shrinks_to_the_free_memory(lathe, tmp_path):
    """A million positions of this model need 1,024 MB."""
    model = make_model("llama", **NARROW, head_dim=64, max_position_embeddings=1_000_000)
    command = ["run", save_model(model, tmp_path), "--device", "cuda", *GREEDY]
    small_gpu = SHIM | {"LATHE_SHIM_MEGABYTES": "500"}
    assert lathe(*command, env=small_gpu).stdout
    failed = lathe(*command, "--context", 1_000_000, env=small_gpu, status=1)
    assert 100_000 < int(re.search(r"cache only (\d+) tokens", failed.stderr)[1]) < 230_000


@pytest.mark.full
@pytest.mark.parametrize(("name", "most_mb"), [("qwen2.5-1.5b", 400), ("llama3-8b", 650)])
def test_working_memory_leaves_the_driver_its_share(lathe, tmp_path, monkeypatch, name, most_mb):
    """Of the 1 GB that is allowed beside weights and cache. Further layers would add none."""
    monkeypatch.syspath_prepend(ROOT / "bench")
    synth = importlib.import_module("synth_gguf")
    path = tmp_path / "model.gguf"
    synth.write_file(str(path), name, synth.SHAPES[name]._replace(layers=2))
    file_mb, reserve_mb = path.stat().st_size / 1e6, 2**28 / 1e6
    full_gpu = SHIM | {"LATHE_SHIM_MEGABYTES": "330", "LATHE_SHIM_MULTIPROCESSORS": "132"}
    command = ["inspect", path, "--plan", "--device", "cuda", "--cpu-experts", 0]
    refused = lathe(*command, env=full_gpu, status=1)
    path.unlink()
    needs = re.search(r"needs (\d+) MB for weights and (\d+) MB", refused.stderr)
    assert int(needs[1]) < 1.03 * file_mb
    assert int(needs[2]) - reserve_mb < most_mb


def test_a_head_size_without_a_kernel_is_named(lathe, tmp_path):
    path = save_model(make_model("qwen3", **NARROW, head_dim=20), tmp_path)
    failed = lathe("run", path, "--device", "cuda", *GREEDY, env=SHIM, status=1)
    assert "heads of size 20" in failed.stderr


@pytest.fixture
def plugin():
    path = BUILD / "liblathe-cuda.so"
    if not path.exists():
        pytest.skip("the CUDA plug-in was not built, as nvcc is not installed")
    return path


def test_the_plugin_exports_one_name_and_needs_no_cuda_library(plugin):
    names = subprocess.check_output(["nm", "-D", "--defined-only", "-j", plugin], text=True)
    assert names.split() == ["lathe_backend"]
    assert "libcu" not in subprocess.check_output(["readelf", "-d", plugin], text=True)


@pytest.mark.usefixtures("plugin")
def test_the_plugin_without_a_driver(lathe, folder):
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        failed = lathe("run", folder, "--device", "cuda", *GREEDY, status=1)
        assert "no NVIDIA driver was found" in failed.stderr
        assert "CUDA" not in lathe("run", folder, *GREEDY).stderr
    else:
        pytest.skip("this machine has an NVIDIA driver")
