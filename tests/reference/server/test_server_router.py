"""Two replicas behind vllm-router, started as docs/deployment.md says."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from byte_models import write_model
from serving import Endpoint, free_port, serve, user, wait_until

ANSWERED = "vllm:e2e_request_latency_seconds_count"

# The openai package calls its own completions route deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def is_ready(router, process):
    assert process.poll() is None
    try:
        return router.send("/v1/models").getresponse().status == 200
    except ConnectionError:
        return False


@contextmanager
def route(replicas, policy):
    router = Endpoint(free_port())
    command = [Path(sys.executable).with_name("vllm-router"), "--policy", policy]
    command += ["--host", "127.0.0.1", "--port", router.port, "--prometheus-port", free_port()]
    command += ["--worker-urls", *(replica.url for replica in replicas)]
    command += ["--worker-startup-check-interval", 1, "--health-check-interval-secs", 1]
    command += ["--health-failure-threshold", 1, "--cb-failure-threshold", 1]
    process = subprocess.Popen(list(map(str, command)))
    try:
        wait_until(lambda: is_ready(router, process), "the router")
        yield router
    finally:
        process.kill()
        process.wait()


class Chat:
    """The router keeps a chat in place by its session header."""

    def __init__(self, client, name):
        self.client, self.name, self.messages = client, name, []

    def take_turn(self):
        self.messages += user(f"{self.name} says something. " * 6)
        *chunks, last = self.client.chat.completions.create(
            model="tiny",
            messages=self.messages,
            max_tokens=4,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_headers={"X-Session-ID": self.name},
        )
        text = "".join(chunk.choices[0].delta.content for chunk in chunks)
        self.messages += [{"role": "assistant", "content": text}]
        return last.usage


class Document:
    """It keeps completions in place by the text that they start with."""

    def __init__(self, client, name):
        self.client, self.text = client, f"{name} says something. " * 6

    def take_turn(self):
        reply = self.client.completions.create(
            model="tiny", prompt=self.text, max_tokens=4, temperature=0
        )
        self.text += reply.choices[0].text + " And then?"
        return reply.usage


@pytest.mark.parametrize(("policy", "kind"), [("consistent_hash", Chat), ("cache_aware", Document)])
def test_a_conversation_stays_on_its_replica_until_that_dies(tmp_path, policy, kind):
    model = write_model(tmp_path / "tiny", context=1024)
    with serve(model) as one, serve(model) as two, route([one, two], policy) as router:
        client = router.openai()
        homes = []
        for name in "abcdef":
            conversation = kind(client, name * 3)
            before = one.metric(ANSWERED)
            usages = [conversation.take_turn() for _ in range(3)]
            assert one.metric(ANSWERED) - before in (0, 3)
            homes.append(one if one.metric(ANSWERED) > before else two)
            assert usages[2].prompt_tokens_details.cached_tokens > usages[1].prompt_tokens - 64

        homes[-1].kill()
        survivor = two if homes[-1] is one else one
        before = survivor.metric(ANSWERED)
        for each in [conversation, *(kind(client, name * 3) for name in "uvwxyz")]:
            assert each.take_turn().completion_tokens == 4
        assert survivor.metric(ANSWERED) - before == 7
