"""Pulls through outages, rate limits and stale tokens, with the settings of huggingface_hub."""

import socket
import threading
from email.utils import formatdate
from http.server import ThreadingHTTPServer

import pytest
from conftest import one_line
from mock_hub import Handler
from serving import PATIENCE, wait_until
from test_hub import GREEDY, HALF, fill_client_cache, hub, listed, model, start_pull, weights
from tiny_folder import write_folder

__all__ = ["hub", "model", "weights"]


def stop(server):
    server.shutdown()
    server.server_close()


def test_an_outage_in_the_middle_of_a_file(hub, weights):
    hub.cuts = [HALF]
    with start_pull("acme/tiny") as pull:
        wait_until(lambda: hub.downloads, "the download")
        stop(hub.storage)
        hub.hang_up.set()
        assert "trying again in 2 s" in pull.stderr.readline()
        hub.storage = ThreadingHTTPServer(hub.storage.server_address, Handler)
        hub.storage.hub = hub
        threading.Thread(target=hub.storage.serve_forever, args=[0.005], daemon=True).start()
        assert pull.wait(PATIENCE) == 0
    assert [offset for _, offset in hub.downloads] == [0, HALF]


@pytest.mark.parametrize(
    ("status", "headers", "said"),
    [
        (429, {"RateLimit": '"api";r=0;t=55', "Retry-After": 7}, "in 56 s"),
        (429, {"RateLimit": '"api";r=9;t=55', "Retry-After": 7}, "in 8 s"),
        (503, {"RateLimit": '"api";r=0;t=55', "Retry-After": 7}, "in 8 s"),
        (429, {"Retry-After": "9" * 30}, "asks for a wait of"),
        (429, {"Retry-After": formatdate(2**32, usegmt=True)}, "asks for a wait of"),
    ],
)
def test_the_stated_wait_is_obeyed(hub, weights, status, headers, said):
    hub.canned = [(status, b"", headers)] * 2
    with start_pull("acme/tiny") as pull:
        line = pull.stderr.readline()
        pull.kill()
    assert said in line


@pytest.mark.parametrize("variable", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
def test_an_expired_token_does_not_bar_a_public_model(lathe, hub, weights, variable):
    hub.canned = [(401,)]
    assert "going on without it" in lathe("pull", "acme/tiny", env={variable: "old"}).stderr
    assert [token for _, token in hub.authorizations if token] == ["Bearer old"]
    message = one_line(lathe("pull", "acme/private", status=1, env={variable: "old"}))
    assert "did not accept your token" in message


def test_the_token_can_be_kept_back(lathe, hub, weights):
    lathe("pull", "acme/tiny", env={"HF_TOKEN": "mine", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    assert not any(token for _, token in hub.authorizations)


@pytest.mark.parametrize("trouble", ["closed", "failing", "no links"])
def test_the_cache_serves_when_the_hub_is_down(lathe, hub, tmp_path, trouble):
    files = write_folder(tmp_path / "folder")
    snapshot = fill_client_cache(hub, "Acme/Tiny", files)
    if trouble == "no links":
        for name in files:
            (snapshot / name).resolve().replace(snapshot / name)
    hub.canned = [(502,)] * 99
    if trouble == "closed":
        stop(hub.api)
    assert "version in the Hugging Face cache is used" in lathe("pull", "acme/tiny").stderr
    assert lathe("run", "acme/tiny", *GREEDY).stdout == lathe("run", "folder", *GREEDY).stdout


def test_an_old_cache_never_replaces_the_stored_version(lathe, hub, tmp_path):
    fill_client_cache(hub, "acme/tiny", write_folder(tmp_path / "old", max_position_embeddings=99))
    hub.publish("acme/tiny", write_folder(tmp_path / "new"))
    lathe("pull", "acme/tiny")
    stop(hub.api)
    assert "version in the store is used" in lathe("pull", "acme/tiny").stderr
    assert "context        512" in lathe("inspect", "acme/tiny").stdout


def test_older_names_of_settings_and_a_cached_commit(lathe, hub, tmp_path):
    snapshot = fill_client_cache(hub, "acme/tiny", write_folder(tmp_path / "folder"))
    cache = snapshot.parents[2].rename(tmp_path / "cache")
    env = {"TRANSFORMERS_OFFLINE": "1", "HUGGINGFACE_HUB_CACHE": str(cache)}
    lathe("pull", f"acme/tiny@{snapshot.name}", env=env)
    assert "no acme/tiny at v2" in one_line(lathe("pull", "acme/tiny@v2", status=1, env=env))
    assert not hub.authorizations and listed(lathe) == [f"acme/tiny@{snapshot.name}"]


def test_a_silent_hub_times_out(lathe, hub):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        env |= {"HF_HUB_ETAG_TIMEOUT": "1", "LATHE_PULL_RETRIES": "0"}
        assert "Timeout" in one_line(lathe("pull", "acme/tiny", status=1, env=env))


def test_a_very_large_file_comes_in_bounded_ranges(lathe, hub, weights):
    """The file is not as long as is claimed, so only the requests are of interest."""
    hub.trees["acme/tiny"][1]["lfs"]["size"] = 2**32 + HALF + 1
    hub.longest_answer = HALF
    message = one_line(lathe("pull", "--force", "acme/tiny", status=1))
    if "GB free" in message:
        pytest.skip("the disk has under 5 GB free")
    assert [offset for _, offset in hub.downloads[:3]] == [0, HALF, 2 * HALF]
    assert hub.download_ends[:3] == [2**32, 2**32 + HALF, None]
