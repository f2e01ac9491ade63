"""bench/check_gpu.py, rehearsed over the host shim; and the models that it generates."""

import importlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import gguf
import numpy as np
import pytest
from conftest import BUILD, ROOT

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no CUDA host shim")


def rehearse(
    models: Path, *arguments: object, env: dict[str, str] | None = None, status: int = 0
) -> str:
    command = [sys.executable, ROOT / "bench/check_gpu.py", "--rehearse"]
    command += ["--build", BUILD, "--models", models, *arguments]
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | (env or {}),
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def rows_in(output: str) -> list[list[str]]:
    lines = [line for line in output.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def write_program(path: Path, script: str) -> None:
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def gpu_rig(monkeypatch: pytest.MonkeyPatch) -> ModuleType:
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("gpu_rig")


def test_the_table_has_every_target(tmp_path: Path, llama_cpp: Path) -> None:
    output = rehearse(tmp_path, "ops", "table", "--llama-cpp", llama_cpp)
    assert "passed: every op" in output
    rows = rows_in(output)
    assert len(rows) == len({(model, work) for model, work, *_ in rows}) == 25
    assert rows[0][:2] == ["llama3-8b", "batch 1"]
    assert all(re.fullmatch(r"[\d.]+x (met|MISSED)", row[-1]) for row in rows)


def test_rows_are_chosen_by_model_or_work_and_need_no_peer(tmp_path: Path) -> None:
    only = "llama3-8b: batch 8, on the CPU,depth"
    rows = rows_in(rehearse(tmp_path, "table", "--only", only, "--rounds", 2))
    assert [row[:2] for row in rows] == [
        ["llama3-8b", "batch 8"],
        ["qwen3-30b-a3b with experts on the CPU", "batch 1"],
        ["qwen3-30b-a3b with experts on the CPU", "prompt 2048"],
        ["llama3-8b", "depth 8192"],
    ]
    assert all(row[2] and not row[4] for row in rows)
    assert "no name has nonsense" in rehearse(tmp_path, "table", "--only", "nonsense")


def test_a_low_bit_type_is_verified_and_timed(tmp_path: Path) -> None:
    output = rehearse(tmp_path, "verify", "types", "--only", "iq3_s")
    assert "passed: verify mixtral-iq3_s" in output
    kinds = {t.tensor_type.name for t in gguf.GGUFReader(tmp_path / "mixtral-iq3_s.gguf").tensors}
    assert kinds == {"IQ3_S", "F32"}
    assert [row[0] for row in rows_in(output)] == 3 * ["llama3-8b-iq3_s"]


def test_lathes_rates_outlive_a_failing_peer(tmp_path: Path) -> None:
    for program in ("llama-bench", "llama-batched-bench"):
        write_program(tmp_path / program, "exit 1")
    output = rehearse(tmp_path, "table", "--only", "bf16,q8_0", "--llama-cpp", tmp_path, status=1)
    assert len(rows_in(output)) == 3


def test_nothing_is_timed_on_a_faulty_gpu(tmp_path: Path) -> None:
    output = rehearse(tmp_path, "ops", "table", env={"LATHE_SHIM_SKIP_REPLAY": "2"}, status=1)
    assert "not run: table, as a check failed" in output


def test_the_suite_has_each_case_that_is_sanitized(tmp_path: Path) -> None:
    output = rehearse(tmp_path, "sanitize")
    assert "passed: " in output
    assert "Not run: nothing" in output


@pytest.mark.parametrize(("megabytes", "verdict"), [(900, "met"), (1100, "MISSED")])
def test_device_memory_is_held_to_its_bound(tmp_path: Path, megabytes: int, verdict: str) -> None:
    script = f'case "$*" in *-lms*) echo {500 + megabytes};; *) echo 500;; esac'
    write_program(tmp_path / "nvidia-smi", script)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert f"MB: {verdict}" in rehearse(tmp_path, "memory", "--only", "llama3", env=env)


@pytest.mark.full
def test_the_whole_check(tmp_path: Path, llama_cpp: Path) -> None:
    rehearse(tmp_path, "--llama-cpp", llama_cpp)


def test_a_full_disk_loses_only_generated_models(
    tmp_path: Path, gpu_rig: ModuleType, monkeypatch: pytest.MonkeyPatch
) -> None:
    small, large, trained = (
        tmp_path / f"{name}.gguf" for name in ("qwen2.5-1.5b", "gpt-oss-20b", "llama3-8b")
    )
    gpu_rig.write_file(str(small), small.stem, gpu_rig.TINY["tiny"])
    gpu_rig.write_file(str(large), large.stem, gpu_rig.FAMILIES["llama"])
    gpu_rig.write_file(str(trained), "another", gpu_rig.FAMILIES["gemma3"])
    rig = gpu_rig.Rig(BUILD, tmp_path, None, 1, False, [])

    def full_while(path: Path) -> None:
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _: SimpleNamespace(free=0 if path.exists() else 2**40)
        )

    full_while(large)
    made = rig.model("tiny")
    assert set(tmp_path.iterdir()) == {small, trained, made}
    full_while(trained)
    with pytest.raises(OSError, match="no room"):
        rig.model("tiny-moe")
    assert set(tmp_path.iterdir()) == {trained, made}


@pytest.mark.parametrize(
    ("family", "only_type"),
    [("llama", None), ("phi3", None), ("gpt-oss", None), ("llama", "Q8_0"), ("llama", "BF16")],
)
def test_generated_matrices_are_centred_scaled_and_unrepeated(
    tmp_path: Path,
    gpu_rig: ModuleType,
    monkeypatch: pytest.MonkeyPatch,
    family: str,
    only_type: str | None,
) -> None:
    monkeypatch.setattr("synth_gguf.PIECE_BYTES", 10_000)
    kind = gguf.GGMLQuantizationType[only_type] if only_type else None
    path = tmp_path / "model.gguf"
    gpu_rig.write_file(str(path), family, gpu_rig.FAMILIES[family], kind)
    tensors = gguf.GGUFReader(path).tensors
    matrices = [tensor for tensor in tensors if tensor.tensor_type.name != "F32"]
    assert not kind or {tensor.tensor_type for tensor in matrices} == {kind}
    for tensor in matrices:
        columns = int(tensor.shape[0])
        rows = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(-1, columns) * columns**0.5
        if tensor.name == "output.weight":
            assert not rows[94:256].any()
            rows = np.delete(rows, slice(94, 256), axis=0)
        assert abs(rows.mean()) < 0.05, tensor.name
        assert 0.7 < rows.std() < 1.42, tensor.name
        assert len(np.unique(rows, axis=0)) == len(rows), tensor.name


def test_an_inconclusive_verify_neither_passes_nor_fails(
    gpu_rig: ModuleType, tmp_path: Path
) -> None:
    rig = gpu_rig.Rig(tmp_path, tmp_path, None, 1, True, [])
    rig.deadline = time.monotonic() + 60
    assert rig.verify("sound", "true")
    assert not rig.verify("sensitive", "sh", "-c", "exit 3")
    with pytest.raises(gpu_rig.RunError, match="status 1"):
        rig.verify("faulty", "false")
    assert len(rig.omissions) == 1 and "sensitive" in rig.omissions[0]
