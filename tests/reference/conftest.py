"""The paths, the fixtures and the few helpers that tests of every area share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("LATHE_BUILD", "build")
LIBRARY = BUILD / ("liblathe.dylib" if sys.platform == "darwin" else "liblathe.so")
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOT_ON_MACOS = {
    "test_cuda": "macOS has neither CUDA nor its host shim",
    "test_fuzz": "the fuzz targets need the linker's --wrap, which macOS lacks",
    "test_soak": "the soak test counts open files in /proc, which macOS lacks",
}


def full(*values):
    """A case that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def pytest_runtest_setup(item):
    for start, reason in NOT_ON_MACOS.items():
        if sys.platform == "darwin" and item.path.name.startswith(start):
            pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def private_store(tmp_path_factory):
    """Keeps the tests away from the user's own models, and from Ollama's registry."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LATHE_HOME", str(tmp_path_factory.mktemp("lathe-home")))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama-models")))
        patch.setenv("LATHE_OLLAMA_REGISTRY", "off")
        yield


@pytest.fixture
def tmp_path(tmp_path_factory):
    """pytest's own holds the test's name and case, so a message that quoted a path would seem to
    name whatever cause the test looks for."""
    return tmp_path_factory.mktemp("t")


@pytest.fixture(scope="session")
def lathe():
    """Runs the command and returns its result, having checked the exit status."""

    def run(*arguments, stdin=b"", status=0, env=None):
        result = subprocess.run(
            [BUILD / "lathe", *map(str, arguments)],
            input=stdin.encode() if isinstance(stdin, str) else stdin,
            capture_output=True,
            env=os.environ | (env or {}),
            timeout=600,
            check=False,
        )
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        assert result.returncode == status, result.stderr
        return result

    return run


def one_line(result):
    """The message of a failed command, which must be all that it said but for progress."""
    lines = [line for line in result.stderr.splitlines() if not line.endswith("digest checked")]
    assert len(lines) == 1 and lines[0].startswith("lathe: ") and not result.stdout, result.stderr
    return lines[0]


@pytest.fixture(scope="session")
def real_model():
    """The folder of a small trained model, fetched by the hub's own client."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside test data is not beside the project, in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of llama.cpp's programs."""
    if not os.environ.get("LLAMA_CPP_BIN"):
        pytest.skip("llama.cpp is not installed: set LLAMA_CPP_BIN, or install micromamba")
    return Path(os.environ["LLAMA_CPP_BIN"])
