"""Each fuzz target, on its seeds and on blind mutations of them. libFuzzer's own runs take far
longer: see docs/development.md."""

import os
import subprocess
import sys

import pytest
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
