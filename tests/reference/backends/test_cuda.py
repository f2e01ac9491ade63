"""The command on the CUDA back end, over the host shim; and the real plug-in without a driver."""

import ctypes
import importlib
import json
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
from conftest import BUILD, ROOT, full
from serving import serve
from tiny_models import make_model, save_model, tokenizer, transformers_logits
from transformers import AutoModelForCausalLM, AutoTokenizer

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


def greedy_reply(model, words=None, prompt=PROMPT, count=8):
    words = words or tokenizer()
    tokens = words.encode(prompt)
    for _ in range(count):
        tokens.append(int(transformers_logits(model, tokens)[-1].argmax()))
    return words.decode(tokens[-count:]).strip()


@pytest.mark.parametrize("graphs", ["1", "0"])
def test_run_says_what_transformers_does(lathe, model, folder, graphs):
    result = lathe(
        "run", folder, "--device", "cuda", *GREEDY, env=SHIM | {"LATHE_CUDA_GRAPHS": graphs}
    )
    assert result.stdout.strip() == greedy_reply(model)


@pytest.mark.parametrize(
    ("capability", "count"), [("90", 2), ("86", 2), full("90", 8), full("86", 8), full("75", 8)]
)
def test_a_trained_model_says_what_transformers_does(lathe, real_model, capability, count):
    """The prompt is too long for the kernels of a small step, which make the rest of the reply."""
    prompt = "It is well known that the capital of France is"
    options = ["--raw", "--temperature", 0, "--repeat-penalty", 1, "-n", count, prompt]
    gpu = SHIM | {"LATHE_SHIM_CAPABILITY": capability}
    result = lathe("run", real_model, "--device", "cuda", *options, env=gpu)
    oracle = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    expected = greedy_reply(oracle, AutoTokenizer.from_pretrained(real_model), prompt, count)
    assert expected.startswith("Paris")
    assert result.stdout.strip() == expected
    assert "warning" not in result.stderr  # such as that it fell back on other kernels


def check_drafts_change_no_reply(lathe, path, stranger, *options, prompt=PROMPT, env=None):
    """The model's own draft tokens are kept, and a stranger's are taken back. Returns the reply."""
    command = ["run", path, "--device", "cuda", "--no-lookup", *options, "--raw", "-n", 24]
    command += ["--temperature", 0, "--repeat-penalty", 1, prompt]
    plain = lathe(*command, env=SHIM | (env or {}))
    assert "guessed" not in plain.stderr
    for draft in (path, stranger):
        drafted = lathe(*command, "--draft", draft, env=SHIM | (env or {}))
        assert drafted.stdout == plain.stdout
        counts = re.search(r"guessed: (\d+) tokens, (\d+) accepted", drafted.stderr)
        assert counts, drafted.stderr
        proposed, accepted = map(int, counts.groups())
        assert accepted > 0 if draft == path else accepted < proposed
    return plain.stdout.strip()


@pytest.mark.parametrize("capability", ["90", "86"])
def test_drafts_change_no_reply(lathe, folder, tmp_path, capability):
    stranger = save_model(make_model("qwen3", hidden_size=32, head_dim=32), tmp_path)
    check_drafts_change_no_reply(lathe, folder, stranger, env={"LATHE_SHIM_CAPABILITY": capability})


def test_a_seed_draws_the_same_text_as_on_the_cpu(lathe, folder):
    options = ["--raw", "-n", 8, "--seed", 5, "--temperature", 0.8, "--top-k", 30, "--top-p", 0.9]
    options += ["--repeat-penalty", 1.3, PROMPT]
    on_gpu = lathe("run", folder, "--device", "cuda", *options, env=SHIM).stdout
    assert on_gpu.strip()
    assert on_gpu == lathe("run", folder, "--device", "cpu", *options).stdout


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


def count_bench(lathe, folder, *options, prompt=0, generate=7, env=None):
    """Each test is run twice. By default that makes two replies of 8 tokens: 16 steps."""
    sizes = ["--prompt", prompt, "--generate", generate, "--repeat", 1]
    result = lathe("bench", folder, "--device", "cuda", *sizes, *options, env=COUNTED | (env or {}))
    return counts_in(result.stderr)


# The embedding, its staging, the choice of rows, the head and two for sampling.
KERNELS_BESIDE_LAYERS = 6
KERNELS_BEHIND_UPLOADS = 2  # the only ones of a step that do not overlap the one before


@pytest.fixture(
    scope="module",
    params=[("qwen3", 1, 5), ("qwen3", 3, 5), ("qwen3_moe", 1, 6), ("qwen3_moe", 3, 6)],
    ids=lambda param: f"{param[0]}-{param[1]}-layers",
)
def stack(request, tmp_path_factory):
    """A model, and the kernels that a step of up to eight tokens may launch."""
    variant, layers, kernels_a_layer = request.param
    model = make_model(variant, **NARROW, head_dim=32, num_hidden_layers=layers)
    return SimpleNamespace(
        folder=save_model(model, tmp_path_factory.mktemp(variant)),
        kernels=kernels_a_layer * layers + KERNELS_BESIDE_LAYERS,
    )


@pytest.mark.parametrize("capability", ["90", full("86")])
@pytest.mark.parametrize("tokens", [1, 2, 8])
def test_a_small_step_takes_five_kernels_a_layer_or_six_with_experts(
    lathe, stack, tokens, capability
):
    gpu = {"LATHE_SHIM_CAPABILITY": capability}
    counts = count_bench(lathe, stack.folder, prompt=tokens, generate=0, env=gpu)
    assert counts.kernels == 2 * stack.kernels


@pytest.mark.parametrize("batch", [2, 8])
def test_a_batch_takes_no_more_kernels(lathe, stack, batch):
    """How many steps there are depends on when each sequence joins. Only the first step of each
    size is not replayed."""
    counts = count_bench(lathe, stack.folder, "--batch", batch, generate=1)
    steps = (counts.kernels - counts.overlapping) / KERNELS_BEHIND_UPLOADS
    assert counts.replays < steps <= counts.replays + batch
    assert counts.kernels == steps * stack.kernels


def test_bench_replays_overlapping_kernels_ahead_of_the_host(lathe, model, folder):
    counts = count_bench(lathe, folder)
    assert counts.kernels == 16 * (5 * model.config.num_hidden_layers + KERNELS_BESIDE_LAYERS)
    assert counts.overlapping == counts.kernels - 16 * KERNELS_BEHIND_UPLOADS
    assert (counts.replays, counts.ahead) == (15, 12)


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


# What the machine is like, what the message must hold, and whether --device auto mentions it.
FAULTS = [
    ({"LATHE_SHIM_DRIVER": "0"}, ["no NVIDIA driver"], False),
    ({"LATHE_SHIM_GPUS": "0"}, ["sees no GPU"], False),
    ({"LATHE_SHIM_DRIVER": "12040"}, ["12.4", "13.0", "update the driver"], True),
    ({"LATHE_SHIM_CAPABILITY": "61"}, ["6.1", "7.5"], True),
    ({"LATHE_CUDA_CAPABILITY": "8.6"}, ['"8.6"', "such as 86"], True),
    ({"LATHE_SHIM_MEGABYTES": "275"}, ["275 MB free", "MB for weights"], True),
    ({"LATHE_SHIM_SKIP_REPLAY": "2"}, ["failed its self-check"], True),
]


@pytest.mark.parametrize(("machine", "phrases", "mentioned"), FAULTS)
def test_cuda_fails_and_auto_uses_the_cpu(lathe, folder, machine, phrases, mentioned):
    failed = lathe("run", folder, "--device", "cuda", *GREEDY, env=SHIM | machine, status=1)
    assert failed.stdout == ""
    assert all(phrase in failed.stderr for phrase in phrases), failed.stderr
    automatic = lathe("run", folder, *GREEDY, env=SHIM | machine)
    assert automatic.stdout == lathe("run", folder, "--device", "cpu", *GREEDY).stdout
    assert ("using the CPU" in automatic.stderr) == mentioned


@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_a_hopper_that_sums_wrongly_takes_the_portable_kernels(lathe, model, folder, device):
    command = ["run", folder, "--device", device, "--verbose", *GREEDY]
    hopper = COUNTED | {"LATHE_SHIM_CAPABILITY": "90"}
    sound = lathe(*command, env=hopper)
    assert "warning" not in sound.stderr
    assert counts_in(sound.stderr).overlapping > 0

    result = lathe(*command, env=hopper | {"LATHE_SHIM_WRONG_HOPPER": "1"})
    assert result.stderr.count("warning: using slower kernels in place of Hopper's") == 1
    assert "of weights on cuda (host shim) in" in result.stderr
    counts = counts_in(result.stderr)
    assert counts.replays > 0
    assert counts.overlapping == 0  # as on any GPU before Hopper
    assert result.stdout.strip() == greedy_reply(model)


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


def test_a_head_size_without_a_kernel_goes_to_the_cpu(lathe, tmp_path):
    path = save_model(make_model("qwen3", **NARROW, head_dim=20), tmp_path)
    helped = lathe("verify", path, "--device", "cuda", env=SHIM)
    assert "the CPU takes" in helped.stderr and "heads of size 20" in helped.stderr
    failed = lathe("run", path, "--device", "cuda", "--cpu-experts", 0, *GREEDY, env=SHIM, status=1)
    assert "cannot run the attention op in layer 0: it has heads of size 20" in failed.stderr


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
