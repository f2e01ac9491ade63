"""What `lathe convert` leaves on disk: whole outputs, and nothing else."""

import ctypes as c
import os
import pty
import resource
import signal
import subprocess

import pytest
from conftest import BUILD
from library import LatheError, call, fields
from tiny_folder import write_folder

OUTPUTS = ["model.gguf", "model.apr", "copy"]
Progress = c.CFUNCTYPE(c.c_bool, c.c_void_p, c.c_uint64, c.c_uint64)


class Options(c.Structure):
    _fields_ = fields(
        (c.c_size_t, "size"),
        (c.c_char_p, "type"),
        (c.c_bool, "portable replace"),
        (c.c_int32, "threads"),
        (Progress, "progress"),
        (c.c_void_p, "log context"),
    )


@pytest.fixture
def source(tmp_path):
    write_folder(tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def place(tmp_path):
    (tmp_path / "out é").mkdir()
    return tmp_path / "out é"


def contents(path):
    files = sorted(each for each in [path, *path.rglob("*")] if each.is_file())
    return {each.relative_to(path): each.read_bytes() for each in files}


def convert_with(progress, source, target):
    options = Options(c.sizeof(Options), progress=Progress(lambda _, *bytes: progress(*bytes)))
    call("lathe_convert", bytes(source), bytes(target), c.byref(options))


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_is_replaced_only_on_request(name, lathe, source, place):
    result = lathe("convert", source, place / name)
    assert (result.stdout, "wrote" in result.stderr) == ("", True)
    before = contents(place)
    assert "--force" in lathe("convert", source, place / name, "--type", "f16", status=1).stderr
    assert contents(place) == before
    lathe("convert", source, place / name, "--type", "f16", "--force")
    assert contents(place) != before
    assert os.listdir(place) == [name]


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_input_is_never_replaced(name, lathe, source, place):
    lathe("convert", source, place / name)
    (place.parent / "link").symlink_to(place)
    before = contents(place)
    inner = place / name / "model.safetensors" if name == "copy" else place
    for path in place / name, place.parent / "link" / name, inner:
        result = lathe("convert", path, place / name, "--force", status=2)
        assert "is the model that is being converted" in result.stderr
    assert contents(place) == before


def test_a_folder_with_other_things_is_never_replaced(lathe, source, place):
    lathe("convert", source, f"{place}/")  # it is empty
    for name in "notes.txt", ".git/HEAD", "1_Pooling/mine", "adapter_model.safetensors":
        (place / name).parent.mkdir(exist_ok=True)
        (place / name).write_text("mine")
        before = contents(place)
        assert name in lathe("convert", source, place, "--force", status=1).stderr
        assert contents(place) == before
        (place / name).unlink()
        if "/" in name:
            (place / name).parent.rmdir()
    (place / "model.safetensors").unlink()
    assert "holds no model" in lathe("convert", source, place, "--force", status=1).stderr
    (place / "folder.gguf").mkdir()
    result = lathe("convert", source, place / "folder.gguf", "--force", status=1)
    assert "not a plain file" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["m.gguf", "--type", "q3"], 2, 'or q4_0, not "q3"'),
        (["folder", "--type", "q8_0"], 2, "cannot hold q8_0"),
        (["m.gguf", "--portable"], 2, "only an .apr file"),
        (["m.safetensors"], 2, "name a folder"),
        (["."], 2, "no name of its own"),
        (["missing/m.gguf"], 1, "No such file"),
    ],
)
def test_wrong_usage(arguments, status, cause, lathe, source, place):
    result = lathe("convert", source, f"{place}/{arguments[0]}", *arguments[1:], status=status)
    assert cause in result.stderr
    assert not os.listdir(place)


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_full_disk_leaves_the_old_output(name, lathe, source, place):
    lathe("convert", source, place / name)
    before = contents(place)
    limit = max(map(len, before.values())) // 4
    result = subprocess.run(
        [BUILD / "lathe", "convert", source, place / name, "--force"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        check=False,
    )
    assert (result.returncode, b"cannot write" in result.stderr) == (1, True)
    assert (contents(place), os.listdir(place)) == (before, [name])


@pytest.mark.parametrize("name", OUTPUTS)
def test_progress_can_cancel(name, source, place):
    with pytest.raises(LatheError, match="cancelled"):
        convert_with(lambda done, total: done < total / 2, source, place / name)
    assert not os.listdir(place)
    seen = []
    convert_with(lambda *bytes: seen.append(bytes) or True, source, place / name)
    assert seen == sorted(seen)
    assert seen[0][0] == 0 < seen[-1][0] == seen[-1][1] == seen[0][1]


def test_progress_counts_aprs_copy_of_a_tied_head_from_the_start(real_model, place):
    totals = []
    for name in "m.gguf", "m.apr":
        with pytest.raises(LatheError, match="cancelled"):
            convert_with(lambda _, total: bool(totals.append(total)), real_model, place / name)
    assert totals[1] - totals[0] == 49152 * 576 * 2


def test_two_conversions_do_not_share_an_output(lathe, source, place):
    messages = []

    def try_again(done, _):
        if not done:
            messages.append(lathe("convert", source, place / "m.gguf", status=1).stderr)
        return True

    convert_with(try_again, source, place / "m.gguf")
    assert "another conversion is writing" in messages[0]
    assert os.listdir(place) == ["m.gguf"]


def test_an_output_that_appears_meanwhile_is_kept(source, place):
    with pytest.raises(LatheError, match="exists"):
        convert_with(lambda *_: (place / "m.gguf").write_text("mine"), source, place / "m.gguf")
    assert (place / "m.gguf").read_text() == "mine"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_output(number, lathe, real_model, source, place):
    """The bar's first drawing shows that writing has begun."""
    screen, terminal = pty.openpty()
    command = [BUILD / "lathe", "convert", real_model, place / "m.gguf", "--type", "q4_k_m"]
    with subprocess.Popen([*command, "--threads", "1"], stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        while b"% of" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(number)
    os.close(screen)
    assert process.returncode == -number
    assert os.listdir(place) == ([".m.gguf.lathe-partial"] if number == signal.SIGKILL else [])
    lathe("convert", source, place / "m.gguf")
    assert os.listdir(place) == ["m.gguf"]


def test_threads_change_no_byte(lathe, source, place):
    written = []
    for threads in 1, 3:
        lathe("convert", source, place / "m.gguf", "--type", "q4_k_m", "--threads", threads)
        written.append(contents(place))
        (place / "m.gguf").unlink()
    assert written[0] == written[1]
