"""What a pull, and `inspect`, learn of a model from its headers alone."""

import json
import signal
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from byte_models import WIDTH, start_model, tiny_weights
from conftest import finish_gguf, one_line
from mock_hub import Handler
from serving import PATIENCE, serve
from test_hub import GREEDY, hub, listed, model, start_pull, wait_until, weights
from tiny_folder import write_folder

__all__ = ["hub", "model", "weights"]


def gguf_bytes(path, edit):
    """edit(writer, tensors) may change the model before it is written."""
    writer, vocabulary_size = start_model(path)
    tensors = tiny_weights(0, False, vocabulary_size)
    edit(writer, tensors)
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values)
    finish_gguf(writer)
    return path.read_bytes()


def with_unknown_type(data):
    """Gives one matrix a type that GGUF does not define."""
    name = b"blk.1.ffn_up.weight"
    place = data.index(name) + len(name) + struct.calcsize("<IQQ")
    return data[:place] + struct.pack("<I", 999) + data[place + 4 :]


def fetched_no_weights(hub):
    return not hub.downloads and not hub.store.exists() and not any(hub.scratch.iterdir())


def test_a_refusal_names_a_file_that_runs(lathe, hub, weights):
    odd = with_unknown_type(weights)
    files = {"m-Q4_K_M.gguf": odd, "m-Q2_K.gguf": weights[:-1], "m-Q4_1.gguf": odd + bytes(32)}
    files |= {"m-Q8_0.gguf": weights + bytes(96), "m-Q5_K_M.gguf": weights + bytes(64)}
    hub.publish("acme/m", files | {"mtp-m.gguf": weights})
    for command in ["pull", "inspect", "run"]:
        message = one_line(lathe(command, "acme/m", status=1))
        assert "acme/m:Q4_K_M would not run (acme/m:m-Q5_K_M.gguf would)" in message
        assert "blk.1.ffn_up.weight has type number 999" in message
        assert str(hub.scratch) not in message
    assert fetched_no_weights(hub) and set(hub.peeks) == {(0, 65536)}
    lathe("run", "acme/m:m-Q5_K_M.gguf", *GREEDY)
    lathe("pull", "--force", "acme/m")
    assert listed(lathe) == ["acme/m:m-Q5_K_M.gguf", "acme/m:Q4_K_M"]


def test_an_unknown_family_is_not_tried_in_every_file(lathe, hub, weights):
    alien = weights.replace(b"llama", b"alien")
    hub.publish("acme/m", {f"m-Q{bits}_K_M.gguf": alien for bits in range(2, 7)})
    assert 'family "alien"' in one_line(lathe("pull", "acme/m", status=1))
    assert len(hub.peeks) == 2
    hub.publish_ollama("library/odd:latest", with_unknown_type(weights))
    assert "odd:latest would not run" in one_line(lathe("pull", "odd", status=1))
    assert not hub.store.exists()


@pytest.mark.parametrize(
    "change", [{"model_type": "alien"}, {"hidden_act": "alien"}, {"num_hidden_layers": 2}]
)
def test_a_folder_is_refused_in_the_loaders_words(lathe, hub, tmp_path, change):
    hub.publish("acme/m", write_folder(tmp_path / "folder", sharded=True, **change))
    reason = one_line(lathe("run", "folder", "Hi", status=1)).removeprefix("lathe: folder: ")
    assert reason in one_line(lathe("pull", "acme/m", status=1))
    assert fetched_no_weights(hub)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_inspect_reads_a_long_header_and_rotary_factors(lathe, hub, tmp_path, honours_ranges):
    def edit(writer, tensors):
        writer.add_custom_alignment(256)
        writer.add_array("general.notes", [["a" * 999] * 100] * 3)
        tensors["rope_freqs"] = np.full(WIDTH // 2, 2, np.float32)

    hub.publish("acme/m", {"m.gguf": gguf_bytes(tmp_path / "m.gguf", edit)})
    hub.honours_ranges = honours_ranges
    assert (
        lathe("inspect", "acme/m", "--json").stdout == lathe("inspect", "m.gguf", "--json").stdout
    )
    assert "needs the weights" in one_line(lathe("inspect", "acme/m", "--plan", status=1))
    assert fetched_no_weights(hub)


def check_same_report(lathe, hub, path):
    files = path.iterdir() if path.is_dir() else [path]
    hub.publish("acme/m", {file.name: file.read_bytes() for file in files if file.is_file()})
    assert lathe("inspect", "acme/m", "--json").stdout == lathe("inspect", path, "--json").stdout
    assert fetched_no_weights(hub)


@pytest.mark.full
def test_no_family_is_refused_for_its_missing_weights(lathe, hub, tmp_path):
    import gguf_files
    import tiny_models

    for design in [*tiny_models.DESIGNS, *tiny_models.RELATIVES]:
        folder = tiny_models.save_model(tiny_models.make_model(design), tmp_path / design)
        check_same_report(lathe, hub, folder)
        check_same_report(lathe, hub, gguf_files.write_gguf(folder, tmp_path / "m.gguf", "Q8_0"))


@pytest.mark.full
def test_no_quantisation_is_refused_for_its_missing_weights(lathe, hub, tmp_path):
    from quantised_files import SCHEMES, write_quantised
    from test_quantised import WHOLE
    from tiny_models import make_model

    for index, scheme in enumerate(SCHEMES.values()):
        folder, _ = write_quantised(make_model("qwen2", **WHOLE), scheme, tmp_path / str(index))
        check_same_report(lathe, hub, folder)


@pytest.mark.full
def test_no_gguf_type_is_refused_for_its_missing_weights(lathe, hub, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "bench")
    import synth_gguf
    from test_gguf_models import save_gguf, write_pair
    from tiny_models import make_model

    source = save_gguf(
        make_model("qwen3_moe", hidden_size=256, head_dim=64, moe_intermediate_size=256), tmp_path
    )
    for kinds in synth_gguf.LOW_BIT_TYPES, synth_gguf.UNSCALED_DEVIATIONS:
        check_same_report(lathe, hub, write_pair(synth_gguf, source, kinds)[0])


@pytest.mark.full
def test_latent_attention_and_residual_streams_are_not_refused(lathe, hub, tmp_path):
    import test_deepseek as deepseek
    import test_muse_and_qwen4 as newest

    models = [deepseek.make(name, tmp_path / name) for name in deepseek.MODELS]
    for tiny in models:
        tiny.gguf = deepseek.write_gguf(tiny, tiny.folder.with_name("m.gguf"))
    for make in newest.make_muse, newest.make_qwen4:
        models.append(newest.in_both_formats(make(), tmp_path / make.__name__))
    for tiny in models:
        check_same_report(lathe, hub, tiny.folder)
        check_same_report(lathe, hub, tiny.gguf)


def test_a_model_too_large_for_memory_gets_a_warning(lathe, hub, weights):
    result = lathe("inspect", "acme/tiny", "--memory-mb", 1)
    assert "would not load on this machine" in result.stderr and "llama" in result.stdout
    assert not lathe("inspect", "acme/tiny").stderr


def test_the_server_refuses_and_warns_too(hub, weights):
    hub.publish("acme/odd", {"m.gguf": with_unknown_type(weights)})
    with serve("--memory-mb", "1", env={"HF_HUB_OFFLINE": "0"}) as server:
        reply = server.send("/api/pull", {"model": "acme/odd", "stream": False}).getresponse()
        assert reply.status == 400 and b"would not run" in reply.read() and not hub.downloads
        statuses = [event.status for event in server.ollama().pull("acme/tiny", stream=True)]
        assert sum(status.startswith("warning: ") for status in statuses) == 1
        assert statuses[-1] == "success"
        hub.publish("acme/other", {"m.gguf": weights})
        reply = server.send("/api/pull", {"model": "acme/other", "stream": False}).getresponse()
        (warning,) = json.load(reply)["warnings"]
        assert "acme/other would not load on this machine" in warning


def test_ctrl_c_clears_the_preview_away(hub, weights, monkeypatch):
    monkeypatch.setattr(Handler, "send_blob", lambda *_: hub.hang_up.wait(PATIENCE))
    with start_pull("acme/tiny") as pull:
        wait_until(lambda: any(hub.scratch.glob("*/*.gguf")), "the preview")
        pull.send_signal(signal.SIGINT)
        assert pull.wait(PATIENCE) == -signal.SIGINT
    assert fetched_no_weights(hub)


def test_a_pull_needs_no_temporary_folder(lathe, hub, weights):
    hub.scratch.rmdir()
    assert "check TMPDIR" in lathe("pull", "acme/tiny").stderr


@pytest.mark.parametrize("other", ["mtp-", "eagle3-", "dflash-", "dspark-", "mmproj-"])
def test_companions_are_not_the_model(lathe, hub, weights, tmp_path, other):
    files = {f"{other}Q4_K_M.gguf": b"companion", "the-model-mtp-Q4_K_M.gguf": weights}
    hub.publish("acme/m", files)
    (tmp_path / "folder").mkdir()
    for name, data in files.items():
        (tmp_path / "folder" / name).write_bytes(data)
    assert lathe("run", "acme/m", *GREEDY).stdout == lathe("run", "folder", *GREEDY).stdout


@pytest.mark.parametrize(
    ("types", "wanted"),
    [("BF16 Q8_0 Q4_K_M", "Q4_K_M"), ("BF16 Q8_0 Q4_0", "Q8_0"), ("BF16 Q4_0", "Q4_0")],
)
def test_a_draft_head_comes_with_its_model(lathe, hub, weights, types, wanted):
    heads = {
        f"MTP/mtp-m-{kind}.gguf": kind.encode() * (9 - i) for i, kind in enumerate(types.split())
    }
    hub.publish("acme/m", heads | {"m-Q4_K_M.gguf": weights, "eagle3-m-Q4_K_M.gguf": b"another's"})
    lathe("pull", "acme/m")
    stored = {path.name for path in hub.store.rglob("*.gguf")}
    assert stored == {"m-Q4_K_M.gguf", f"mtp-m-{wanted}.gguf"}
    # This one is no head, as the load finds out.
    assert f"mtp-m-{wanted}.gguf" in lathe("run", "acme/m", *GREEDY).stderr
    assert "draft head" not in lathe("run", "acme/m", *GREEDY, "--no-draft-head").stderr


def test_a_head_by_itself_can_be_pulled_but_not_run(lathe, hub):
    config = json.dumps({"model_type": "llama", "draft_vocab_size": 8}).encode()
    tensors = safetensors.numpy.save({"midlayer.hidden_norm.weight": np.ones(8, np.float32)})
    hub.publish("acme/EAGLE3-m", {"config.json": config, "model.safetensors": tensors})
    lathe("pull", "acme/EAGLE3-m")
    assert "this is a draft head" in one_line(lathe("run", "acme/EAGLE3-m", *GREEDY, status=1))


def test_a_stale_index(lathe, hub, tmp_path):
    files = write_folder(tmp_path / "folder", sharded=True)
    expected = lathe("run", "folder", *GREEDY).stdout
    index = "model.safetensors.index.json"
    stale = json.dumps({"weight_map": {"w": "model-00001-of-00005.safetensors"}}).encode()
    (tmp_path / "folder" / index).write_bytes(stale)
    hub.publish("acme/m", files | {index: stale})
    assert lathe("run", "acme/m", *GREEDY).stdout == expected
    assert lathe("run", "folder", *GREEDY).stdout == expected
    (tmp_path / "folder/model-00002-of-00002.safetensors").unlink()
    assert "00002-of-00002" in one_line(lathe("run", "folder", "Hi", status=1))
