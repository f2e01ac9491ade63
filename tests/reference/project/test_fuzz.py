"""Each fuzz target, on its seeds and on blind mutations of them, and failing allocations. They need
the build with AddressSanitizer. libFuzzer's own runs take far longer: see docs/development.md."""

import os
import subprocess
import sys

import pytest
from byte_models import write_model
from conftest import BUILD, ROOT

sys.path.insert(0, str(ROOT / "tests/fuzz"))
from make_seeds import write_seeds

TARGETS = sorted(path.stem.removeprefix("fuzz_") for path in ROOT.glob("tests/fuzz/fuzz_*.c"))
IS_FULL = "LATHE_TEST_FULL" in os.environ


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    write_seeds(folder, with_families=IS_FULL)
    return folder


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_and_mutations(seeds, name):
    inputs = sorted((seeds / name).iterdir())
    runs = 5000 if IS_FULL else 200
    command = [BUILD / f"fuzz/fuzz_{name}", str(runs), seeds / f"{name}.dict", *inputs]
    result = subprocess.run(command, cwd=seeds, capture_output=True, check=False)
    assert result.returncode == 0, (result.stderr, (seeds / "failed-input").read_bytes())
    assert result.stdout.decode() == f"{len(inputs) + runs} inputs\n"


def family_models(folder):
    import gguf_files
    import tiny_models

    for design in tiny_models.DESIGNS:
        yield tiny_models.save_model(tiny_models.make_model(design), folder / design)
        yield gguf_files.write_gguf(folder / design, folder / f"{design}.gguf", "Q8_0")


def test_each_failed_allocation_is_reported(tmp_path):
    """The long form also loads every design, and fails repeats of one call stack."""
    models = [write_model(tmp_path / "model.gguf"), *(family_models(tmp_path) if IS_FULL else [])]
    ranks = os.environ.get("LATHE_FAILURE_RANKS", "4" if IS_FULL else "1")
    command = [BUILD / "fuzz/fail_allocations", ranks, ROOT / "tests/fuzz/requests.txt", *models]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    assert int(result.stdout.split()[0]) > 1000
