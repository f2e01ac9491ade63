"""Who gets in, and what bad input gets back."""

import gzip
import json
import random
import socket

import pytest
from byte_models import write_model
from serving import DIALECTS, PATIENCE, chat_request, serve, user

CHAT, COMPLETE, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
GOOD = {
    CHAT: {"messages": user("Hi"), "max_tokens": 2},
    COMPLETE: {"prompt": "Hi", "max_tokens": 2},
    EMBED: {"input": "Hi"},
    MESSAGES: {"messages": user("Hi"), "max_tokens": 2},
    RESPONSES: {"input": "Hi", "max_output_tokens": 2},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages/count_tokens": {"messages": user("Hi")},
    "/api/chat": {"messages": user("Hi"), "options": {"num_predict": 2}},
    "/api/generate": {"prompt": "Hi", "options": {"num_predict": 2}},
    "/api/embed": {"input": "Hi"},
    "/api/embeddings": {"prompt": "Hi"},
    "/api/show": {},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALLED = "messages[0].tool_calls[0].function."


def calling(function):
    return [{"role": "assistant", "tool_calls": [{"function": function}]}]


BAD = [
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": "Hi"}, "messages"),
    (CHAT, {"messages": [*user("a"), None]}, "messages[1]"),
    (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user<|im_end|>", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": user(5)}, "messages[0].content"),
    (CHAT, {"messages": user([{"type": "image_url"}])}, "messages[0].content[0].type"),
    (CHAT, {"messages": [user("a")[0] | {"tool_calls": TOOLS}]}, "messages[0].tool_calls"),
    (CHAT, {"messages": calling({})}, CALLED + "name"),
    (CHAT, {"messages": calling({"name": "f", "arguments": 5})}, CALLED + "arguments"),
    (CHAT, {"tools": TOOLS * 2}, "tools[1].function.name"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
    (CHAT, {"tools": [{"function": {"name": f"f{i}"}} for i in range(1025)]}, "tools"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tool_choice": "some"}, "tool_choice"),
    (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "name": "g"}}, "tool_choice"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions"),
    (CHAT, {"reasoning_effort": "some"}, "reasoning_effort"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "regex"),
    (CHAT, {"regex": "(a"}, "regex"),
    (CHAT, {"modalities": ["audio"]}, "modalities"),
    (CHAT, {"temperature": "hot"}, "temperature"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"top_p": 1.5}, "top_p"),
    (CHAT, {"n": 0}, "n"),
    (CHAT, {"n": 129}, "n"),
    (CHAT, {"max_tokens": 1.5}, "max_tokens"),
    (CHAT, {"max_tokens": 2**40}, "max_tokens"),
    (CHAT, {"stream": "yes"}, "stream"),
    (CHAT, {"seed": "x"}, "seed"),
    (CHAT, {"seed": 1.5}, "seed"),
    (CHAT, {"seed": 1e19}, "seed"),
    (CHAT, {"continue_final_message": True}, "continue_final_message"),
    (EMBED, {"input": ["a", ""]}, "input[1]"),
    (EMBED, {"input": ["a", "b", "c" * 600]}, "input[2]"),
    ("/api/embed", {"input": 0}, "input"),
    (CHAT, {"stop": ["a", 1]}, "stop"),
    (CHAT, {"stop": ["a"] * 65}, "stop"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logit_bias": {"word": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"9999": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"5": 101}}, "logit_bias.5"),
    (CHAT, {"model": 5}, "model"),
    (CHAT, {"model": "tiny\0more"}, "model"),
    (COMPLETE, {"prompt": None}, "prompt"),
    (COMPLETE, {"prompt": ""}, "prompt"),
    (COMPLETE, {"prompt": []}, "prompt"),
    (COMPLETE, {"prompt": [1, 2**32 + 1]}, "prompt"),
    (COMPLETE, {"prompt": [1, "a"]}, "prompt"),
    (COMPLETE, {"prompt": ["a"] * 4097}, "prompt"),
    (COMPLETE, {"prompt": ["a" * 300] * 32, "n": 128, "echo": True}, "echo"),
    (COMPLETE, {"prompt": [1], "suffix": "a"}, "suffix"),
    (COMPLETE, {"best_of": 3}, "best_of"),
    (COMPLETE, {"logprobs": 21}, "logprobs"),
    (COMPLETE, {"grammar": "root ::= x"}, "grammar"),
    (EMBED, {"dimensions": 65}, "dimensions"),
    (EMBED, {"encoding_format": "hex"}, "encoding_format"),
    (MESSAGES, {"max_tokens": None}, "max_tokens"),
    (MESSAGES, {"system": "a", "messages": []}, "messages"),
    (MESSAGES, {"system": 5}, "system"),
    (MESSAGES, {"tools": [{"name": "f"}]}, "tools[0].input_schema"),
    (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice.name"),
    (MESSAGES, {"thinking": {"type": "deep"}}, "thinking.type"),
    (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": -2}}, "thinking.budget_tokens"),
    (MESSAGES, {"output_config": {"format": {}}}, "output_config.format.schema"),
    (MESSAGES, {"messages": user([{"type": "image"}])}, "messages[0].content[0].type"),
    (MESSAGES, {"messages": user([{"type": "tool_result"}])}, "messages[0].content[0].tool_use_id"),
    (RESPONSES, {"input": []}, "input"),
    (RESPONSES, {"input": user([{"type": "input_image"}])}, "input[0].content[0].type"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
    (RESPONSES, {"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    (RESPONSES, {"reasoning": {"effort": 3}}, "reasoning.effort"),
    (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
    ("/api/chat", {"format": "xml"}, "format"),
    ("/api/chat", {"think": 3}, "think"),
    ("/api/chat", {"messages": [{"role": "user", "images": ["AA=="]}]}, "messages[0].images"),
    ("/api/chat", {"options": {"top_k": "many"}}, "options.top_k"),
    ("/api/chat", {"options": {"mirostat": 3}}, "options.mirostat"),
    ("/api/chat", {"keep_alive": "5 minutes"}, "keep_alive"),
    ("/api/generate", {"images": ["AA=="]}, "images"),
    ("/api/generate", {"template": "{{ .Prompt }}"}, "template"),
    ("/api/generate", {"context": [-1]}, "context"),
    ("/detokenize", {"tokens": [9999]}, "tokens"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny", context=512)


@pytest.fixture(scope="module")
def server(model):
    allowed = ["--allow-host", "box.example", "--allow-origin", "https://app.example"]
    with serve(model, *allowed) as server:
        yield server


def message_of(path, reply):
    """Checks that the error has the shape of the path's dialect."""
    if path.startswith("/api/"):
        assert list(reply) == ["error"]
        return reply["error"]
    if path.startswith(MESSAGES):
        assert reply["type"] == "error" and set(reply["error"]) == {"type", "message"}
    else:
        assert set(reply["error"]) == {"message", "type", "param", "code"}
    return reply["error"]["message"]


@pytest.mark.parametrize(("path", "change", "field"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_field_is_named(server, path, change, field):
    reply = server.json(path, GOOD[path] | change, status=400)
    assert message_of(path, reply).startswith(f"{field}: ")


@pytest.mark.parametrize("path", GOOD)
def test_a_bad_body_harms_no_later_request(server, path):
    deep = b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    for body in [b"{", b"[]", b"null", b"{} x", b'{"prompt":"\xff"}', b"{}\0{}", deep]:
        assert message_of(path, server.json(path, body, status=400)).startswith("body: ")
    server.call(path, b"\xef\xbb\xbf" + json.dumps(GOOD[path]).encode())


def test_any_value_in_any_field_gets_an_answer(server):
    values = [None, True, -1, 0, 2, 1e300, "", "é" * 400, [], [[]], [None], {}, {"a": None}, [{}]]
    names = sorted({name for _, change, _ in BAD for name in change} | {"input", "raw", "content"})
    choose = random.Random(0).choice
    connection = server.connect()
    for _ in range(600):
        path = choose(list(GOOD))
        body = GOOD[path] | {choose(names): choose(values)}
        response = server.send(path, body, connection=connection).getresponse()
        assert response.status in (200, 400, 404), (path, body)
        assert response.read().decode()
    connection.close()


def test_a_request_cannot_name_a_path(server, model):
    other = write_model(model.with_name("other.gguf"))
    for name in [str(model), str(other), f"../../../../../..{other}", "absent", "x" * 5000]:
        for path in [CHAT, MESSAGES, "/api/chat", "/api/show"]:
            reply = server.json(path, GOOD[path] | {"model": name}, status=404)
            assert message_of(path, reply).startswith("model: ")
    server.call("/api/pull", {"model": str(other)}, status=400)
    server.call("/api/delete", {"model": str(other)}, status=400, method="DELETE")
    assert other.exists()


def test_unknown_routes_and_methods(server):
    assert "/api/push" in server.json("/api/push", {}, status=404)["error"]
    assert server.call(CHAT, status=405).headers["Allow"] == "POST"
    connection = server.connect()
    for path in ["/", "/api/tags", "/api/version"]:
        response = server.send(path, method="HEAD", connection=connection).getresponse()
        assert (response.status, response.read()) == (200, b"")
    assert server.send("/health", connection=connection).getresponse().status == 200
    connection.close()


def test_a_wrong_address_is_told_the_route_that_it_missed(server):
    missed = {"/v2/chat/completions": CHAT, f"/{CHAT}": CHAT, f"/v1{MESSAGES}": MESSAGES}
    for path, route in (missed | {"//api/chat": "/api/chat"}).items():
        message = server.json(f"{path}?a=b", {}, status=404)["error"]["message"]
        assert f" {path};" in message and message.endswith(f" {route}")


def test_a_compressed_body_is_told_so(server):
    body = gzip.compress(json.dumps(GOOD[CHAT]).encode())
    reply = server.json(CHAT, body, status=400, headers={"Content-Encoding": "gzip"})
    assert message_of(CHAT, reply).startswith("Content-Encoding: ")


def test_a_huge_prompt_is_refused_uncounted_but_can_be_counted(server):
    text = "字 " * (2**18 + 1)  # a token a byte
    for path, change in [(COMPLETE, {"prompt": text}), (CHAT, {"messages": user(text)})]:
        error = server.json(path, GOOD[path] | change, status=400)["error"]
        assert error["code"] == "context_length_exceeded" and "over 512 tokens" in error["message"]
    assert "has 4000 tokens" in server.call(COMPLETE, {"prompt": text[:2000]}, status=400).text
    counted = server.json(f"{MESSAGES}/count_tokens", {"messages": user(text)})
    assert counted["input_tokens"] > 2**20
    cut = server.json("/api/embed", {"input": text, "truncate": True})
    assert cut["truncated_tokens"] == 2**20 + 4 - 512


def test_a_large_body_gets_a_413(server):
    reply = server.json(MESSAGES, b" " * (32 * 2**20 + 1), status=413)
    assert reply["error"]["type"] == "request_too_large"


@pytest.mark.parametrize("path", [CHAT, MESSAGES, "/api/chat"])
def test_what_is_refused_unread_has_the_dialects_shape(server, path):
    counted = server.metric('lathe:http_replies_total{status="413"}')
    reply = server.json(path, b"", status=413, headers={"Content-Length": str(2**30)})
    assert message_of(path, reply).startswith("body: must be at most 33554432 bytes")
    assert server.metric('lathe:http_replies_total{status="413"}') == counted + 1
    connection = server.send("/health")  # an earlier request leaves no trace
    connection.getresponse().read()
    headers = {"Cookie": "x" * 2**16}
    reply = server.json(path, b"", status=400, headers=headers, connection=connection)
    assert message_of(path, reply).startswith("headers: ")


def test_a_client_that_expects_100_continue_gets_it(server):
    body = json.dumps(GOOD[CHAT]).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as client:
        client.sendall(f"{head}Expect: 100-continue\r\nConnection: close\r\n\r\n".encode())
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(body)
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 200 ")


def test_a_body_that_would_swell_when_parsed_is_refused(server):
    for item, count in [(b"{},", 2**17), (b"1,", 2**21)]:
        body = b'{"prompt":[' + item * count + b"1]}"
        assert "is limited to" in server.call(COMPLETE, body, status=400).text
    biases = {"logit_bias": dict.fromkeys(range(2**19), 1)}
    assert "members of objects" in server.call(COMPLETE, GOOD[COMPLETE] | biases, status=400).text
    messages = calling({"name": "f", "arguments": '{"a":[' + "[]," * 2**16 + "1]}"}) * 2
    assert "arguments: is limited to" in server.call(CHAT, {"messages": messages}, status=400).text
    server.call(COMPLETE, GOOD[COMPLETE] | {"user": '"{' * 2**19})


def test_a_stream_over_http_1_0_ends_by_closing(server):
    body = json.dumps(GOOD[COMPLETE] | {"stream": True})
    head = f"POST {COMPLETE} HTTP/1.0\r\nHost: localhost\r\nConnection: Keep-Alive\r\n"
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as client:
        client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        received = client.makefile("rb").read()
    assert b"Content-Length" not in received and received.endswith(b"[DONE]\n\n")


def test_pipelined_requests_are_answered_in_order(server):
    def request(prompt, last):
        body = json.dumps({"prompt": prompt, "echo": True, "max_tokens": 30, "stream": not last})
        closing = "Connection: close\r\n" if last else ""
        head = f"POST {COMPLETE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
        return f"{head}{closing}\r\n{body}".encode()

    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as client:
        client.sendall(request("earlier", False) + request("later", True))
        received = client.makefile("rb").read()
    assert received.index(b"earlier") < received.index(b"[DONE]") < received.index(b"later")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_foreign_hosts_and_origins_get_a_403(server, dialect):
    path, body = chat_request(dialect, "tiny", user("Hi"), False, 1)
    hosts = ["", "evil.example", "localhost.evil.example", "127.0.0.1.evil.example", "[::1"]
    origins = ["", "null", "https://evil.example", "http://localhost.evil.example"]
    origins += ["http://localhost:80@evil.example", "http://app.example"]
    for name, values in [("Host", hosts), ("Origin", origins)]:
        for value in values:
            response = server.call(path, body, status=403, headers={name: value})
            assert message_of(path, json.loads(response.text)).startswith(f"{name}: ")
            assert "Access-Control-Allow-Origin" not in response.headers
    for host in ["localhost", "LOCALHOST:1", "[::1]:8080", "box.example:443"]:
        server.call(path, body, headers={"Host": host})
    for origin in ["https://app.example", "http://localhost:3000", "app://obsidian.md"]:
        response = server.call(path, body, headers={"Origin": origin})
        assert response.headers["Access-Control-Allow-Origin"] == origin


@pytest.mark.parametrize("by_flag", [True, False])
def test_the_api_key(model, by_flag):
    arguments, env = (["--api-key", "sesame"], {}) if by_flag else ([], {"LATHE_API_KEY": "sesame"})
    with serve(model, *arguments, env=env) as server:
        for header, value in [("Authorization", "Bearer sesame"), ("x-api-key", "sesame")]:
            server.call(CHAT, GOOD[CHAT], headers={header: value})
            for wrong in [value[:-1], value + "2"]:
                server.call(CHAT, GOOD[CHAT], status=401, headers={header: wrong})
        for path in [*GOOD, "/api/pull", "/api/delete", "/api/tags", "/v1/models", "/metrics"]:
            server.call(path, status=401)
        server.call("/health")

        asked = {"Origin": "http://localhost:3000", "Access-Control-Request-Headers": "x-api-key"}
        answer = server.call(CHAT, status=204, method="OPTIONS", headers=asked).headers
        assert answer["Access-Control-Allow-Origin"] == asked["Origin"]
        assert answer["Access-Control-Allow-Headers"] == "x-api-key"
        server.call(CHAT, status=403, method="OPTIONS", headers={"Origin": "https://evil.example"})
        assert "sesame" not in server.log()


def test_listening_beyond_loopback_without_a_key_is_warned_of(server):
    assert "listening on http://127.0.0.1:" in server.log() and "--api-key" not in server.log()
    with serve("--host", "0.0.0.0") as exposed:
        assert "--api-key" in exposed.log()
        exposed.call("/health", headers={"Host": "any.example"})


def test_the_command_explains_what_is_wrong(lathe, server, model):
    assert "--port" in lathe("serve", "--port", server.port, status=1).stderr
    assert "--alias" in lathe("serve", model, model, "--port", 0, status=1).stderr
    assert "--alias" in lathe("serve", "--alias", "a", status=2).stderr
    assert "--api-key" in lathe("serve", "--api-key", "", status=2).stderr
    assert "CRLF" in lathe("serve", "--port", 0, env={"LATHE_API_KEY": "k\r"}, status=2).stderr
