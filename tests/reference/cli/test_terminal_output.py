"""What a model writes cannot drive a terminal, and reaches a pipe unchanged."""

import json
import os
import pty
import subprocess
import tty
from array import array
from contextlib import suppress

import pytest
from byte_models import TURN_END, write_model
from conftest import BUILD
from scripted import CALLING_TEMPLATE, SCRIPTED_DEVICE
from serving import PATIENCE

SPELLED = "a\x1b]52;c;aGk=\x07\x9b2J\r\x08\x7f\t\xa3\u011b\nb"
SHOWN = "a^[]52;c;aGk=^G<U+009B>2J^M^H^?\t\xa3\u011b\nb"


def outputs(arguments, stream, on_terminal, given="", env=None):
    """What the command writes to `stream`, which is "stdout" or "stderr"."""
    reader, writer = pty.openpty() if on_terminal else os.pipe()
    if on_terminal:
        tty.setraw(writer)
    subprocess.run(
        [BUILD / "lathe", *arguments],
        input=given.encode(),
        env=os.environ | {"NO_COLOR": "1"} | (env or {}),
        timeout=PATIENCE,
        check=True,
        **{stream: writer},
    )
    os.set_blocking(reader, False)
    written = b""
    with suppress(BlockingIOError):
        while True:
            written += os.read(reader, 4096)
    os.close(reader)
    os.close(writer)
    return written.decode()


@pytest.mark.parametrize(("on_terminal", "expected"), [(True, SHOWN), (False, SPELLED)])
def test_a_reply_and_its_reasoning(tmp_path, on_terminal, expected):
    model = write_model(tmp_path / "model.gguf", template=CALLING_TEMPLATE)
    reply = [*f"<think>{SPELLED}</think>{SPELLED}".encode(), TURN_END]
    (tmp_path / "script").write_bytes(array("i", [0, len(reply), *reply]).tobytes())
    names = ["FILE", "TRANSCRIPT", "PAUSE"]
    files = [tmp_path / file for file in ["script", "transcript", "pause"]]
    env = SCRIPTED_DEVICE | {f"SCRIPT_{n}": file for n, file in zip(names, files, strict=True)}
    arguments = ["run", model, "Go", "--device", "cuda", "--temperature", "0"]
    assert outputs(arguments, "stdout", on_terminal, env=env) == expected + "\n"
    assert expected in outputs(arguments, "stderr", on_terminal, env=env)


@pytest.mark.parametrize(("on_terminal", "expected"), [(True, SHOWN), (False, SPELLED)])
def test_a_rendered_template(tmp_path, on_terminal, expected):
    (template := tmp_path / "chat.jinja").write_text("{{ text }}")
    given = json.dumps({"text": SPELLED})
    assert outputs(["template", template], "stdout", on_terminal, given) == expected


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_files_metadata(tmp_path, on_terminal):
    model = write_model(tmp_path / "model.gguf", template="{{ messages }}" + SPELLED)
    report = outputs(["inspect", model, "--json"], "stdout", on_terminal)
    assert "\x1b" not in report and json.loads(report)["family"] == "llama"
    assert {"\x9b" in report, "\x7f" in report, "<U+009B>" not in report} == {not on_terminal}
