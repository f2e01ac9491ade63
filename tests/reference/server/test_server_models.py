"""Several models: the stores, loading and unloading, and pulls from a registry on loopback."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import ollama
import pytest
from byte_models import write_model
from mock_hub import install, mock_hub, ollama_model, sha256
from scripted import SCRIPTED_DEVICE
from serving import DIALECTS, chat_pieces, chat_request, read_events, serve, user, wait_until

PARAMETERS = {"temperature": 0, "num_predict": 9, "stop": ["never said"]}


def add_to_ollama_store(store, name, weights, **layers):
    path = f"manifests/registry.ollama.ai/library/{name}/latest"
    install(store, path, *ollama_model(weights, **layers))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [write_model(folder / str(seed), seed).read_bytes() for seed in range(3)]


@pytest.fixture(scope="module")
def store(tmp_path_factory, weights):
    store = tmp_path_factory.mktemp("ollama")
    for name, content in zip(["one", "two", "three"], weights, strict=True):
        add_to_ollama_store(store, name, content)
    parameters = json.dumps(PARAMETERS)
    add_to_ollama_store(store, "pirate", weights[0], system="Say arr.", params=parameters)
    add_to_ollama_store(store, "adapted", weights[0], adapter="LoRA")
    add_to_ollama_store(store, "damaged", weights[0][:-1000])
    return {"OLLAMA_MODELS": store}


def loaded(server):
    return sorted(model.model.removesuffix(":latest") for model in server.ollama().ps().models)


def answer(server, name):
    return "".join(chat_pieces(server, "openai", name, user("Hi"), False))


def test_ollama_models_run_in_place_with_their_manifest(store, weights):
    with serve(env=store) as server:
        client = server.ollama()
        listed = {model.model: model for model in client.list().models}
        assert listed["one:latest"].size == len(weights[0])
        assert listed["one:latest"].details.family == "llama"
        shown = client.show("pirate")
        assert "<|im_start|>" in shown.template and shown.capabilities == ["completion", "insert"]
        assert shown.modelinfo["llama.context_length"] == 65536
        assert "num_predict 9" in " ".join(shown.parameters.split())
        assert loaded(server) == []

        instructed = [{"role": "system", "content": "Say arr."}, *user("Hi")]
        expected = client.chat("one", instructed, options=PARAMETERS).message.content
        assert len(expected) == 9 and not answer(server, "one").startswith(expected)
        assert client.chat("pirate", user("Hi")).message.content == expected
        assert client.generate("pirate:latest", "Hi").response == expected
        for dialect in DIALECTS:
            assert chat_pieces(server, dialect, "pirate", user("Hi"), False, 9) == [expected]
        own = [{"role": "system", "content": "Be plain."}, *user("Hi")]
        plain = client.chat("one", own, options=PARAMETERS).message.content
        assert client.chat("pirate", own).message.content == plain
        assert loaded(server) == ["one"]  # the two names share their weights

        with pytest.raises(ollama.ResponseError, match="adapted.*cannot use the adapter"):
            client.chat("adapted", user("Hi"))
        with pytest.raises(ollama.ResponseError, match="damaged"):
            client.chat("damaged", user("Hi"))
        with pytest.raises(ollama.ResponseError, match="Ollama"):
            client.delete("one")
        assert "model: " in server.call("/v1/completions", {"prompt": "a"}, status=400).text
        assert loaded(server) == ["one"] and answer(server, "one")


def test_keep_alive(store, tmp_path):
    with serve(write_model(tmp_path / "named", 9), "--keep-alive", 0.05, env=store) as server:
        client = server.ollama()
        assert client.generate("one", keep_alive="1h30m").done_reason == "load"
        (one,) = [model for model in client.ps().models if model.model == "one:latest"]
        assert 5000 < (one.expires_at - datetime.now(UTC)).total_seconds() <= 5400
        client.chat("two", keep_alive=-1)
        answer(server, "three")
        wait_until(lambda: loaded(server) == ["named", "one", "two"], "the idle model to go")
        assert client.generate("one", keep_alive=0).done_reason == "unload"
        assert loaded(server) == ["named", "two"]
        client.embed("two", "text", keep_alive="0s")
        wait_until(lambda: loaded(server) == ["named"], "the model to go after its request")


def test_the_least_recently_used_model_makes_room(store):
    with serve("--max-loaded", 2, env=store) as server:
        for name in ["one", "two", "one", "three"]:
            answer(server, name)
        assert loaded(server) == ["one", "three"]


def test_a_model_is_unloaded_when_the_device_is_full(store):
    with serve("--device", "cuda", env=store | SCRIPTED_DEVICE | {"SCRIPT_ROOM": 2}) as server:
        for name in ["one", "two", "one", "three"]:
            answer(server, name)
        assert loaded(server) == ["one", "three"]


def test_models_take_turns_without_harming_a_request(store):
    with serve("--max-loaded", 1, "--context", 256, env=store) as server:
        names = ["one", "two", "three"]
        alone = [answer(server, name) for name in names]
        assert len(set(alone)) == 3
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda name: answer(server, name), names * 6)) == alone * 6


def test_a_busy_model_is_not_taken_from_its_client(store):
    with serve("--max-loaded", 1, env=store) as server:
        busy = server.send(*chat_request("openai", "one", user("Hi"), False, 60_000))
        server.wait_for_metric("vllm:num_requests_running", 1)
        waiting = server.send(*chat_request("openai", "two", user("Hi"), False))
        before = server.metric("vllm:generation_tokens_total")
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > before + 50, "tokens")
        assert loaded(server) == ["one"]
        busy.close()
        assert waiting.getresponse().status == 200
        assert loaded(server) == ["two"]


@pytest.fixture
def registry(weights):
    with mock_hub() as hub:
        hub.publish_ollama("library/fresh:latest", weights[1], system="Be new.")
        yield hub


def test_pull_run_and_delete(registry, weights):
    with serve(env={"LATHE_OLLAMA_REGISTRY": registry.url}) as server:
        client = server.ollama()
        first, *_, last_file, end = client.pull("fresh", stream=True)
        assert (first.status, end.status) == ("pulling manifest", "success")
        assert last_file.digest == f"sha256:{sha256(weights[1])}"
        assert last_file.completed == last_file.total == len(weights[1])
        assert client.pull("fresh").status == "success"
        assert [model["id"] for model in server.json("/v1/models")["data"]] == ["fresh:latest"]
        assert server.json("/api/show", {"name": "fresh"})["system"] == "Be new."
        assert answer(server, None) == answer(server, "fresh")  # the only model needs no name

        assert client.delete("fresh").status == "success"
        assert client.list().models == [] and loaded(server) == []
        server.call("/api/delete", {"model": "fresh"}, status=404, method="DELETE")
        server.call("/api/pull", {"model": "absent", "stream": False}, status=404)
        with pytest.raises(ollama.ResponseError, match="no model absent"):
            list(client.pull("absent", stream=True))  # an error inside the stream


@pytest.mark.parametrize("arguments", [(), ("fresh",), ("fresh", "--alias", "mine")])
def test_an_update_takes_the_place_of_the_loaded_version(registry, weights, store, arguments):
    with serve(env=store) as server:
        old, new = answer(server, "two"), answer(server, "three")
    assert old != new
    name = arguments[-1] if arguments else "fresh"
    registry.publish_ollama("library/fresh:latest", weights[1])
    with serve(*arguments, env={"LATHE_OLLAMA_REGISTRY": registry.url}) as server:
        server.ollama().pull("fresh")
        assert answer(server, name) == old
        registry.publish_ollama("library/fresh:latest", weights[2])
        server.ollama().pull("fresh")
        assert answer(server, name) == new
        wait_until(lambda: loaded(server) == [name], "the old version to be unloaded")
        server.json("/api/show", {"model": name})


def test_a_stalled_pull_holds_up_nobody_and_ends_with_its_client(registry, weights, tmp_path):
    registry.publish_ollama("library/slow:latest", weights[2])
    registry.cuts = [10**9, 100_000]  # the configuration comes whole, and the weights stall
    model = write_model(tmp_path / "named")
    with serve(model, env={"LATHE_OLLAMA_REGISTRY": registry.url}) as server:
        pulling = server.send("/api/pull", {"model": "slow"})
        assert any(
            event.get("completed") == 100_000 for event in read_events(pulling.getresponse())
        )
        assert answer(server, "named")
        pulling.close()
        server.wait_for_metric('lathe:http_replies_total{status="499"}', 1)
        assert [model.model for model in server.ollama().list().models] == ["named"]

        assert server.ollama().pull("slow").status == "success"
        assert registry.downloads[-1] == (sha256(weights[2]), 100_000)
        assert answer(server, "slow")


def test_a_repeat_penalty_covers_64_tokens_as_in_ollama(tmp_path, weights):
    add_to_ollama_store(tmp_path, "plain", weights[0])
    add_to_ollama_store(tmp_path, "varied", weights[0], params='{"repeat_penalty": 3}')
    add_to_ollama_store(tmp_path, "short", weights[0], params='{"repeat_last_n": 4}')
    with serve(env={"OLLAMA_MODELS": tmp_path}) as server:

        def reply(model, **fields):
            return server.complete("Once", model=model, max_tokens=150, **fields)

        last_4, last_64, whole = (
            reply("plain", repeat_penalty=3, repeat_last_n=count) for count in [4, 64, -1]
        )
        assert len({last_4, last_64, whole}) == 3
        assert reply("plain", repeat_penalty=3) == reply("varied") == last_64
        assert reply("short", repeat_penalty=3) == last_4
        assert reply("plain", repetition_penalty=3) == whole


def test_a_busy_model_stays_open_unless_its_place_is_still_needed(store):
    with serve("--max-loaded", 1, env=store) as server:
        path, body = chat_request("openai", "one", user("Hi"), True, 60_000)
        unread = server.send(path, body | {"n": 8})  # it pauses, and so never ends
        assert unread.getresponse().status == 200

        def is_leaving():
            return server.ollama().ps().models[0].expires_at <= datetime.now(UTC)

        waiting = server.send(*chat_request("openai", "two", user("Hi"), False))
        wait_until(is_leaving, "the place to be asked for")
        waiting.close()
        assert answer(server, "one")
        assert server.ollama().generate("one", keep_alive=0).done_reason == "unload"
        assert answer(server, "one") and "unloaded" not in server.log()
        unread.close()
        wait_until(lambda: loaded(server) == [], "the model to go once idle")


def test_a_model_on_the_command_line_outlasts_a_clients_keep_alive(tmp_path):
    with serve(write_model(tmp_path / "named")) as server:
        client = server.ollama()
        client.generate("named", keep_alive="5m")
        assert (client.ps().models[0].expires_at - datetime.now(UTC)).days > 365
        client.generate("named", keep_alive=0)
        assert loaded(server) == []


def test_an_embedding_model_is_shown_as_one(tmp_path):
    with serve(write_model(tmp_path / "embedder", pooling="LAST")) as server:
        assert server.ollama().show("embedder").capabilities == ["embedding"]


def test_a_manifests_settings_without_effect_are_warned_of(tmp_path, weights):
    add_to_ollama_store(tmp_path, "odd", weights[0], params='{"tfs_z": 2, "num_ctx": 4096}')
    with serve("odd", "--context", 256, env={"OLLAMA_MODELS": tmp_path}) as server:
        assert "no effect here: tfs_z" in server.log() and "num_ctx of 4096" in server.log()


def test_a_manifests_num_ctx_sets_the_context(tmp_path, weights):
    add_to_ollama_store(tmp_path, "plain", weights[0])
    add_to_ollama_store(tmp_path, "narrow", weights[0], params='{"num_ctx": 128}')
    with serve(env={"OLLAMA_MODELS": tmp_path}) as server:
        body = {"prompt": "x" * 200, "max_tokens": 1}
        server.call("/v1/completions", body | {"model": "plain"})
        refusal = server.call("/v1/completions", body | {"model": "narrow"}, status=400)
        assert "128 tokens" in refusal.text
        assert sorted(model.context_length for model in server.ollama().ps().models) == [128, 65536]


def test_a_file_is_served_without_a_home_folder(tmp_path):
    homeless = dict.fromkeys(["HOME", "XDG_DATA_HOME", "LATHE_HOME"], "")
    with serve(write_model(tmp_path / "tiny"), env=homeless) as server:
        assert [model["id"] for model in server.json("/v1/models")["data"]] == ["tiny"]
        server.call("/v1/models/absent", status=404)


def test_an_alias_is_listed_in_place_of_the_stored_model_that_it_hides(store, tmp_path):
    with serve(write_model(tmp_path / "tiny"), "--alias", "one", env=store) as server:
        listed = {model["id"] for model in server.json("/v1/models")["data"]}
        assert "one" in listed and "one:latest" not in listed
        shown = server.call("/api/show", {"model": "one", "verbose": True})
        assert shown.headers["X-Ignored-Fields"] == "verbose"
