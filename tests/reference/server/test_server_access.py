"""What one client can learn of another, and who may manage models."""

import http.client
import json
import sys

import pytest
from byte_models import write_model
from serving import PATIENCE, serve, user

CHAT = "/v1/chat/completions"
KEYS = ["--api-key", "first", "--api-key", "second"]
FIRST, SECOND = {"Authorization": "Bearer first"}, {"x-api-key": "second"}
PAGE, ALLOWED = "http://localhost:3000", "http://localhost:4000"


def requests_for(text):
    """For each route: a body, and the way to the count of cached tokens in its reply."""
    chat, openai = {"messages": user(text)}, ["usage", "prompt_tokens_details", "cached_tokens"]
    brief = {"stream": False, "options": {"num_predict": 1}}
    return {
        CHAT: (chat | {"max_tokens": 1}, openai),
        "/v1/completions": ({"prompt": text, "max_tokens": 1}, openai),
        "/v1/responses": (
            {"input": text, "max_output_tokens": 1},
            ["usage", "input_tokens_details", "cached_tokens"],
        ),
        "/v1/messages": (chat | {"max_tokens": 1}, ["usage", "cache_read_input_tokens"]),
        "/api/chat": (chat | brief, ["prompt_eval_cached_count"]),
        "/api/generate": ({"prompt": text} | brief, ["prompt_eval_cached_count"]),
    }


def is_cached(server, path, text, fields=None, **options):
    body, way = requests_for(text * 30)[path]
    count = server.json(path, body | (fields or {}), **options)
    for key in way:
        count = count.get(key, 0)
    return count >= 30 * len(text) - 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny", context=4096)


@pytest.fixture(scope="module")
def keyed(model):
    with serve(model, *KEYS, env={"LATHE_API_KEY": "replaced"}) as server:
        yield server


@pytest.fixture(scope="module")
def keyless(model):
    with serve(model, "--allow-origin", ALLOWED, "--allow-host", "box.example") as server:
        yield server


def test_any_of_the_keys_gets_in(keyed):
    for key, status in [("first", 200), ("second", 200), ("third", 401), ("replaced", 401)]:
        keyed.call("/v1/models", status=status, headers={"x-api-key": key})


@pytest.mark.parametrize("path", requests_for(""))
def test_prefixes_stay_with_their_key_user_and_salt(keyed, path):
    owners = [({}, FIRST), ({}, SECOND), ({}, FIRST | {"X-Forwarded-For": "192.0.2.1"})]
    stated = [{"user": "a"}, {"user": "b"}, {"user": 7}, {"safety_identifier": "a"}]
    stated += [{"metadata": {"user_id": name}} for name in "ab"]
    stated += [{"cache_salt": "a"}, {"cache_salt": "b"}, {"user": "a", "cache_salt": "a"}]
    owners += [(fields, FIRST) for fields in stated]
    for expected in (False, True):
        for fields, headers in owners:
            assert is_cached(keyed, path, path, fields, headers=headers) == expected, fields


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has one loopback address")
def test_prefixes_stay_with_their_address(keyless):
    def from_address(address):
        connection = http.client.HTTPConnection("127.0.0.1", keyless.port, PATIENCE, (address, 0))
        return is_cached(keyless, CHAT, "where", connection=connection)

    assert [from_address(f"127.0.0.{n}") for n in (1, 2, 1, 2)] == [False, False, True, True]


def test_an_embedded_text_stays_with_its_owner(keyed):
    keyed.call("/v1/embeddings", {"input": "embed" * 30}, headers=FIRST)
    assert not is_cached(keyed, "/v1/completions", "embed", headers=SECOND)
    assert is_cached(keyed, "/v1/completions", "embed", headers=FIRST)


def test_a_team_may_share_prefixes_but_for_salted_ones(model):
    with serve(model, *KEYS, "--share-prefixes") as server:
        assert not is_cached(server, CHAT, "team", {"user": "a"}, headers=FIRST)
        assert is_cached(server, CHAT, "team", {"user": "b"}, headers=SECOND)
        assert not is_cached(server, CHAT, "team", {"cache_salt": "s"}, headers=FIRST)
        assert is_cached(server, CHAT, "team", {"cache_salt": "s"}, headers=SECOND)


@pytest.mark.parametrize(
    "user_id",
    [
        lambda device, session: json.dumps({"device_id": device, "session_id": session}),
        lambda device, session: f"user_{device}_account__session_{session}",
    ],
)
def test_claude_codes_sessions_share_prefixes_on_one_device(keyless, user_id):
    stated = [{"metadata": {"user_id": user_id(*each)}} for each in ["a1", "a2", "b1"]]
    hits = [is_cached(keyless, "/v1/messages", "session", fields) for fields in stated]
    assert hits == [False, True, False]


def test_a_salt_is_a_string(keyless):
    reply = keyless.json(CHAT, {"messages": user("Hi"), "cache_salt": 1}, status=400)
    assert reply["error"]["param"] == "cache_salt"


def check_management(server, headers, is_allowed):
    """A name that is no name gets a 400, and so shows that the route was reached."""
    nameless, status = {"model": "/"}, 400 if is_allowed else 403
    server.call("/api/pull", nameless, status, headers=headers)
    server.call("/api/delete", nameless, status, headers=headers, method="DELETE")
    chat = requests_for("Hi")["/api/chat"][0] | {"keep_alive": 0}
    ignored = server.call("/api/chat", chat, headers=headers).headers["X-Ignored-Fields"]
    assert ignored == (None if is_allowed else "keep_alive")
    for path in ["/api/chat", "/api/generate"]:
        server.call(path, {"keep_alive": 0}, 200 if is_allowed else 403, headers=headers)
    if not is_allowed:
        assert len(server.json("/api/ps", headers=headers)["models"]) == 1


@pytest.mark.parametrize(
    ("headers", "is_allowed"),
    [
        ({}, True),
        ({"Origin": ALLOWED}, True),
        ({"Origin": "app://obsidian.md"}, True),
        ({"Origin": "http://localhost:8080", "Host": "localhost:8080"}, True),
        ({"Origin": PAGE}, False),
        ({"Host": "box.example"}, False),
        ({"X-Forwarded-For": "192.0.2.1"}, False),
        ({"Forwarded": "for=192.0.2.1"}, False),
    ],
)
def test_who_manages_models_without_a_key(keyless, headers, is_allowed):
    check_management(keyless, headers, is_allowed)


def test_a_key_manages_models_from_anywhere(keyed):
    check_management(keyed, SECOND | {"Origin": PAGE, "X-Forwarded-For": "192.0.2.1"}, True)


def test_a_keyless_server_beyond_loopback_only_chats(model):
    with serve(model, "--host", "0.0.0.0", "--allow-origin", ALLOWED) as server:
        for headers in [{}, {"Origin": ALLOWED}, {"Origin": "app://obsidian.md"}]:
            check_management(server, headers, False)


@pytest.mark.parametrize("damage", ["removed", "emptied"])
def test_a_load_error_keeps_its_folder_to_the_log(model, tmp_path, damage):
    (folder := tmp_path / "private: my models").mkdir()
    broken = write_model(folder / "broken.gguf")
    with serve(model, broken, "--alias", "a", "--alias", "b", "--max-loaded", 1) as server:
        if damage == "removed":
            broken.unlink()
        else:
            broken.write_bytes(b"")
        for path, (body, _) in (requests_for("Hi") | {"/api/show": ({}, [])}).items():
            status = 404 if damage == "removed" else 400
            told = server.call(path, body | {"model": "b"}, status).text
            assert "broken.gguf" in told and "my models" not in told and tmp_path.name not in told
        assert str(broken) in server.log()


def test_an_error_in_the_store_keeps_its_folder_to_the_log(tmp_path):
    (home := tmp_path / "my store").symlink_to(home.name)  # a loop, which even root cannot read
    requests = [(path, body, "POST") for path, (body, _) in requests_for("Hi").items()]
    with serve(env={"LATHE_HOME": home}) as server:
        for path, body, method in [
            *requests,
            ("/api/show", {}, "POST"),
            ("/api/delete", {}, "DELETE"),
        ]:
            told = server.call(path, body | {"model": "owner/name"}, 500, method=method).text
            assert "cannot open manifest.json: " in told and "my store" not in told
        assert str(home) in server.log()
