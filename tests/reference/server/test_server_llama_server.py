"""llama-server's routes, with the requests that llama.vim (autoload/llama.vim) and SillyTavern
(public/scripts/textgen-settings.js) send, and those of lm-evaluation-harness's remote tokenizer."""

import json

import pytest
from byte_models import CHATML, SCRIPT, SCRIPT_TEXT, TURN_END, VOCABULARY, write_model
from scripted import staged
from serving import read_events, serve, user

CODE = "one\n    two\n  three\nfour"
LLAMA_VIM = {
    "id_slot": 0,
    "input_prefix": "def f():\n",
    "input_suffix": "\nf()\n",
    "input_extra": [{"text": "x = 1\n", "time": [1, 2], "filename": "a.py"}],
    "prompt": "    re",
    "n_predict": 128,
    "stop": [],
    "n_cmpl": 1,
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 600_000,
    "response_fields": ["content", "timings/predicted_n", "truncated", "timings/absent"],
}
SILLY_TAVERN = json.loads(r"""{
    "prompt": "Hi", "stream": true, "max_new_tokens": 50, "max_tokens": 50, "n_predict": 50,
    "temperature": 0.7, "top_p": 0.5, "top_k": 40, "min_p": 0, "typical_p": 0.9, "typical": 0.9,
    "top_a": 0.2, "tfs": 1, "tfs_z": 0.9, "top_n_sigma": 1, "min_keep": 2, "seed": -1,
    "repetition_penalty": 1.2, "repeat_penalty": 1.2, "repeat_last_n": 0, "mirostat": 0,
    "dry_multiplier": 0.8, "dry_penalty_last_n": 0, "dry_sequence_breakers": ["\n", ":"],
    "xtc_probability": 0.5, "xtc_threshold": 0.1, "dynatemp_range": 0.2, "grammar": "",
    "logit_bias": [[5, false], [6, 2]], "skip_special_tokens": true, "truncation_length": 8192,
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc",
                 "temperature"]}""")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(folder):
    with serve(write_model(folder / "script", scripted=True), "--context", 512) as server:
        yield server


@pytest.fixture(scope="module")
def stage(folder):
    coder = write_model(folder / "model", controls=["<|repo_name|>", "<|file_sep|>"])
    with staged(folder, coder, write_model(folder / "other"), "--context", 512) as stage:
        yield stage


def test_a_completion_has_llama_servers_members(server):
    body = {"prompt": "Hi", "return_tokens": True, "n_probs": 2}
    reply = server.json("/completion", body)
    tokens = [VOCABULARY.index(piece) for piece in SCRIPT]
    expected = {"content": SCRIPT_TEXT, "tokens": tokens, "prompt": "Hi", "model": "script"}
    expected |= {"stop": True, "stop_type": "eos", "truncated": False, "has_new_line": False}
    expected |= {"tokens_evaluated": 2, "tokens_predicted": len(tokens)}
    assert {key: reply[key] for key in expected} == expected
    assert [each["id"] for each in reply["completion_probabilities"]] == tokens
    assert len(reply["completion_probabilities"][0]["top_logprobs"]) == 2
    settings = reply["generation_settings"]
    assert [settings[key] for key in ["temperature", "top_k", "min_p"]] == pytest.approx(
        [0.8, 40, 0.05]
    )
    stopped = server.json("/completions", {"prompt": [72, 105], "stop": ["6, 7"]})
    assert [stopped[key] for key in ["content", "stop_type", "stopping_word", "tokens"]] == [
        " 4, 5, ",
        "word",
        "6, 7",
        [],
    ]
    several = server.json("/completion", {"prompt": ["a", "bb"], "n_cmpl": 2, "n_predict": 1})
    assert [(each["index"], each["tokens_evaluated"], each["stop_type"]) for each in several] == [
        (index, 1 + index // 2, "limit") for index in range(4)
    ]


def test_sillytaverns_preset_streams(server):
    connection = server.send("/completion", SILLY_TAVERN)
    response = connection.getresponse()
    *news, last = read_events(response)
    connection.close()
    assert "".join(each["content"] for each in [*news, last]) == SCRIPT_TEXT
    assert [token for each in news for token in each["tokens"]][-1] == TURN_END
    assert last["stop"] and not any(each["stop"] for each in news)
    assert {"top_a", "tfs_z"} <= set(response.headers["X-Ignored-Fields"].split(", "))


def test_cache_prompt_says_whether_a_prefix_is_reused(server):
    body = {"prompt": "x" * 100, "n_predict": 1}
    counts = [
        server.json("/completion", body | {"cache_prompt": asked})["timings"]["cache_n"]
        for asked in [True, False, True]
    ]
    assert counts[:2] == [0, 0] and counts[2] >= 96


def test_a_prompt_may_mix_texts_and_token_ids(server):
    def prompts(given):
        replies = server.json("/completion", {"prompt": given, "n_predict": 1, "n_cmpl": 2})
        return [each["prompt"] for each in replies[::2]]

    assert prompts(["H", 105, "!", 33]) == prompts([72, "i!!"]) == ["Hi!!"]
    assert prompts(["a", [98, "c"]]) == ["a", "bc"]
    refusal = server.json("/completion", {"prompt": ["a", 2**20]}, status=400)
    assert refusal["error"]["message"].startswith("prompt: item 1 is not a token id")


def test_tokenize_takes_llama_servers_options(server):
    mixed = {"content": ["aé", TURN_END], "with_pieces": True}
    assert server.json("/tokenize", mixed)["tokens"] == [
        {"id": 97, "piece": "a"},
        {"id": 0xC3, "piece": [0xC3]},
        {"id": 0xA9, "piece": [0xA9]},
        {"id": TURN_END, "piece": "<|im_end|>"},
    ]
    spelled = {"content": "<|im_end|>", "parse_special": False}
    assert server.json("/tokenize", spelled)["tokens"] == list(b"<|im_end|>")


def test_a_bias_of_a_text_is_that_of_each_of_its_tokens(server):
    def reply(biases):
        body = {"prompt": "Hi", "n_predict": 30, "seed": 1, "logit_bias": biases, "min_p": 0}
        return server.json("/completion", body | {"temperature": 500, "top_k": 3})["content"]

    expected = reply([[ord(letter), 1000] for letter in "xyz"])
    assert set(expected) == set("xyz")
    assert reply([["xyz", 1000]]) == reply({"xy": 1000, str(ord("z")): 1000}) == expected
    assert reply({"wxyz": 1000, "w": False}) == expected
    for biases in [[["a" * 257, 1]], [["a", 1]] * 4097]:
        refusal = server.json("/completion", {"prompt": "a", "logit_bias": biases}, status=400)
        assert refusal["error"]["param"] == "logit_bias"


def test_what_llama_server_obeys_and_lathe_cannot_is_refused(server):
    for name, value in [("grammar", "root ::= !<[5]>"), ("adaptive_target", 1), ("n_probs", 21)]:
        refusal = server.json("/completion", {"prompt": "a", name: value}, status=400)
        assert refusal["error"]["param"] == name


def test_llama_vims_request_gets_llama_servers_prompt(stage):
    stage.script(CODE + "<|im_end|>")
    whole = stage.server.json("/infill", LLAMA_VIM | {"model": "model", "n_indent": 0})
    assert whole == {"content": CODE, "timings/predicted_n": len(CODE) + 1, "truncated": False}
    assert stage.transcript() == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nx = 1\n<|file_sep|>filename\n"
        f"<|fim_prefix|>def f():\n    re<|fim_suffix|>\nf()\n<|fim_middle|>{CODE}"
    )
    warming = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0}
    warming |= {"samplers": [], "response_fields": [""], "model": "model"}
    assert stage.server.json("/infill", LLAMA_VIM | warming) == {}


def test_indentation_and_time_end_a_completion_at_a_line(stage):
    stage.script(CODE * 10 + "<|im_end|>")
    body = LLAMA_VIM | {"model": "model", "n_cmpl": 2}
    outdented = stage.server.json("/infill", body)
    assert [each["content"] for each in outdented] == ["one\n    two\n  "] * 2
    late = stage.server.json("/infill", body | {"n_indent": 0, "t_max_predict_ms": 1e-9})
    assert [each["content"] for each in late] == ["one\n"] * 2
    stage.server.wait_until_idle()


def test_the_oldest_files_give_way(stage):
    stage.script("a<|im_end|>", model="other")
    files = [{"text": letter * 150 + "<|im_end|>"} for letter in "wxyz"]
    reply = stage.server.json("/infill", LLAMA_VIM | {"model": "other", "input_extra": files})
    assert reply["truncated"]
    kept = "".join(f"\n\n--- snippet ---\n\n{file['text']}" for file in files[2:])
    assert stage.transcript().startswith(kept + "<|fim_prefix|>def")


def test_props_and_tokenizer_info_describe_a_model(server, stage):
    props, info = server.json("/props"), server.json("/tokenizer_info")
    assert props["default_generation_settings"]["n_ctx"] == info["model_max_length"] == 512
    assert props["chat_template"] == info["chat_template"] == CHATML
    assert (props["bos_token"], info["eos_token"], info["pad_token"]) == ("<s>", "<|im_end|>", None)
    assert props["model_path"] == "script"
    encoded = server.json("/tokenize", {"prompt": info["eos_token"], "add_special_tokens": False})
    assert encoded["tokens"] == [TURN_END]
    assert stage.server.json("/props?model=other")["model_alias"] == "other"
    assert stage.server.json("/props", status=400)["error"]["param"] == "model"


def test_routes_without_v1(server):
    chat = {"messages": user("Hi")}
    assert server.json("/chat/completions", chat)["choices"][0]["message"]["content"] == SCRIPT_TEXT
    assert server.json("/responses", {"input": "Hi"})["object"] == "response"
    assert server.json("/models") == server.json("/v1/models")
    assert server.json("/v1/health") == {"status": "ok"}
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert server.json("/apply-template", chat)["prompt"] == prompt
    vector = server.json("/v1/embeddings", {"input": "Hi"})["data"][0]["embedding"]
    assert server.json("/embedding", {"content": "Hi"}) == [{"index": 0, "embedding": [vector]}]
