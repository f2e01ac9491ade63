"""The rarer samplers, held to llama.cpp's own samplers in libllama.

llama.cpp says which tokens are left at each position, and with what logits. A plain request that
is confined to those, with the same seed, must then draw the very token that the sampler drew."""

import ctypes as c
import math
import re

import pytest
from byte_models import VOCABULARY, write_model
from library import Model
from llama_library import open_llama_cpp
from serving import serve

PROMPT = list(b"the cat sat; the cat ran: the cat s; the cat sat; the ca")
LENGTH = 24
FLOAT, SEED = c.c_float, c.c_uint32(1)
KEEP_ONE, KEEP_FIVE = c.c_size_t(1), c.c_size_t(5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "m", context=512)


@pytest.fixture(scope="module")
def server(path):
    with serve(path) as server:
        yield server


@pytest.fixture(scope="module")
def peer(llama_cpp, path):
    return open_llama_cpp(llama_cpp, path)


def draw(server, prompt, count, **settings):
    body = {"prompt": prompt, "max_tokens": count, "seed": 5, "ignore_eos": True, "logprobs": 0}
    (choice,) = server.json("/v1/completions", body | settings)["choices"]
    spelled = choice["logprobs"]["tokens"]
    return [
        int(text[-2:], 16) if text.startswith("bytes:") else VOCABULARY.index(text.encode())
        for text in spelled
    ]


def positions(server, path, prompt=PROMPT, **settings):
    """Each token of a reply, with the tokens before it and the logits that it was drawn from."""
    reply = draw(server, prompt, LENGTH, **settings)
    plain = {key: settings[key] for key in ["temperature", "allowed_token_ids"] if key in settings}
    assert reply != draw(server, prompt, LENGTH, **plain)
    with Model(path) as model:
        rows = model.logits(prompt + reply, len(prompt) - 1)
    return [(token, prompt + reply[:i], rows[i]) for i, token in enumerate(reply)]


TEMPERATURE, TYPICAL = ("temp", FLOAT(1.5)), ("typical", FLOAT(0.6), KEEP_ONE)
XTC = ("xtc", FLOAT(1), FLOAT(0.1), KEEP_ONE, SEED)
CUTS = [("top_k", 30), TYPICAL, ("top_p", FLOAT(0.9), KEEP_ONE), ("min_p", FLOAT(0.1), KEEP_ONE)]
ALL = {"top_k": 30, "typical_p": 0.6, "top_p": 0.9, "min_p": 0.1, "xtc_probability": 1}


@pytest.mark.parametrize(
    ("settings", "chain"),
    [
        ({"typical_p": 0.6}, [TEMPERATURE, TYPICAL]),
        ({"xtc_probability": 1}, [TEMPERATURE, XTC]),
        (ALL, [TEMPERATURE, *CUTS, XTC]),
        (ALL | {"samplers": "edskypmxt"}, [*CUTS, XTC]),
        (ALL | {"samplers": ["Top-K", "xtc", "temp"]}, [CUTS[0], XTC]),
        ({"top_n_sigma": 1}, [("top_n_sigma", FLOAT(1))]),
        (  # not typical, for which llama.cpp's entropy is NaN after top-n-sigma
            ALL | {"top_n_sigma": 2, "typical_p": 1},
            [("top_n_sigma", FLOAT(2)), TEMPERATURE, CUTS[0], *CUTS[2:], XTC],
        ),
        ({"top_p": 0.05, "min_keep": 5}, [TEMPERATURE, ("top_p", FLOAT(0.05), KEEP_FIVE)]),
        ({"min_p": 0.9, "min_keep": 5}, [TEMPERATURE, ("min_p", FLOAT(0.9), KEEP_FIVE)]),
        (
            {"top_k": 6, "xtc_probability": 1, "min_keep": 5},
            [("top_k", 6), TEMPERATURE, (*XTC[:3], KEEP_FIVE, SEED)],
        ),
    ],
    ids=[
        *["typical", "xtc", "temperature first", "temperature last", "only some", "sigma"],
        *["sigma first", "top-p keeps five", "min-p keeps five", "xtc keeps five"],
    ],
)
def test_truncations_leave_llama_cpps_tokens(server, path, peer, settings, chain):
    # The model's other logits are all equal, and llama.cpp splits ties.
    untied = {"temperature": 1.5, "allowed_token_ids": list(range(32, 127))}
    for token, before, logits in positions(server, path, **untied, **settings):
        left = peer.apply(chain, logits, among=slice(32, 127))
        left = [each for each, logit in left.items() if logit > -math.inf]
        assert [token] == draw(server, before, 1, temperature=1.5, allowed_token_ids=left)


@pytest.mark.parametrize(("spread", "exponent"), [(1.2, 1), (4, 3)])
def test_dynamic_temperature_is_llama_cpps(server, path, peer, spread, exponent):
    settings = {"dynatemp_range": spread, "dynatemp_exponent": exponent, "top_k": 20}
    untied = {"temperature": 1.5, "allowed_token_ids": list(range(32, 127))}
    chain = [("top_k", 20), ("temp_ext", FLOAT(1.5), FLOAT(spread), FLOAT(exponent))]
    for token, before, logits in positions(server, path, **untied, **settings):
        left = peer.apply(chain, logits, among=slice(32, 127))
        best = max(left, key=left.get)
        fixed = {"temperature": float(logits[best]) / left[best], "allowed_token_ids": list(left)}
        assert [token] == draw(server, before, 1, **fixed)


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_bounds_surprise_as_llama_cpp_does(server, path, peer, version):
    tau, eta = 2.5, 0.3
    bound = 2 * tau  # which is how a new sampler of llama.cpp's is given ours
    settings = {"mirostat": version, "mirostat_tau": tau, "mirostat_eta": eta, "top_k": 1}
    for token, before, logits in positions(server, path, temperature=1.5, **settings):
        shared = SEED, FLOAT(bound / 2), FLOAT(eta)
        link = ("mirostat", len(logits), *shared, 100) if version == 1 else ("mirostat_v2", *shared)
        left = peer.apply([TEMPERATURE, link], logits)
        assert [token] == draw(server, before, 1, temperature=1.5, allowed_token_ids=list(left))
        surprise = math.log2(sum(math.exp(logit - left[token]) for logit in left.values()))
        bound -= eta * (surprise - tau)


@pytest.mark.parametrize(
    ("allowed", "window", "breakers"),
    [(2, 64, None), (1, 30, ["c"]), (2, 500, ["cc", "; t", "tta"]), (0, 500, ["\n"])],
)
def test_dry_penalises_as_llama_cpp_does(server, path, peer, allowed, window, breakers):
    few = {"allowed_token_ids": list(b"cat:"), "temperature": 3}  # so that runs repeat
    settings = {"dry_multiplier": 6, "dry_base": 1.4, "dry_allowed_length": allowed}
    settings |= {"dry_penalty_last_n": window, "dry_sequence_breakers": breakers}
    link = peer.dry(6, 1.4, allowed, window, breakers or ["\n", ":", '"', "*"])
    for token, before, logits in positions(server, path, **few, **settings):
        left = peer.apply([link], logits, before)
        biases = [[each, left[each] - float(logits[each])] for each in few["allowed_token_ids"]]
        assert [token] == draw(server, before, 1, logit_bias=biases, **few)


def test_xtc_acts_as_often_as_it_is_asked_to(server):
    def firsts(**settings):
        body = {"prompt": PROMPT, "max_tokens": 1, "n": 128, "seed": 1, "xtc_threshold": 0.01}
        return [each["text"] for each in server.json("/v1/completions", body | settings)["choices"]]

    never, always, some = (firsts(xtc_probability=p) for p in (0, 1, 0.25))
    telling = [(b, mixed) for a, b, mixed in zip(never, always, some, strict=True) if a != b]
    assert all(mixed in pair for *pair, mixed in zip(never, always, some, strict=True))
    assert 0.12 < sum(b == mixed for b, mixed in telling) / len(telling) < 0.38


def test_a_host_sampler_obeys_masks_and_scores_its_own_token(server, path):
    settings = {"typical_p": 0.3, "regex": "[a-f]{9}-[0-9]{9}", "ignore_eos": False}
    body = {"prompt": PROMPT, "max_tokens": 19, "logprobs": 0} | settings
    (choice,) = server.json("/v1/completions", body)["choices"]
    assert re.fullmatch(settings["regex"], choice["text"])
    reply = list(choice["text"].encode())
    scored = {"prompt": PROMPT + reply, "max_tokens": 0, "logprobs": 0, "echo": True}
    (again,) = server.json("/v1/completions", scored)["choices"]
    assert choice["logprobs"]["token_logprobs"] == again["logprobs"]["token_logprobs"][-19:]


def test_an_order_that_lathe_cannot_follow_is_refused(server):
    body = {"prompt": "a", "top_p": 0.9, "samplers": ["min_p", "temperature", "top_p"]}
    server.json("/v1/completions", body | {"min_p": 0})
    refusal = server.json("/v1/completions", body | {"min_p": 0.1}, status=400)
    assert refusal["error"]["param"] == "samplers"
