"""The makefiles and the scripts in tools/, on stand-ins for what they call."""

import os
import select
import shutil
import subprocess
import sys
import time

import pytest
from conftest import ROOT


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@pytest.fixture
def checkout(tmp_path):
    """The makefiles and the header, under a path with a space."""
    folder = tmp_path / "my code"
    for name in ["mk", "include"]:
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "Makefile", folder)
    return folder


def make(checkout, *arguments, **variables):
    return run("make", *arguments, cwd=checkout, env={"PATH": os.environ["PATH"], **variables})


@pytest.mark.parametrize("prefix", ["", "."])
def test_uninstall_spares_the_checkout(checkout, prefix):
    result = make(checkout, "uninstall", f"PREFIX={prefix}")
    assert result.returncode and "PREFIX is empty, or is the checkout" in result.stderr
    assert (checkout / "include/lathe.h").exists()


def test_warnings_stop_only_the_tests_builds(checkout):
    (checkout / "a.c").write_text("static int unused;\n")
    (checkout / "mk/own.mk").write_text("test-own:\n\t$(MAKE) build/obj/a.o\n")
    assert "-Werror" in make(checkout, "test-own").stderr
    result = make(checkout, "build/obj/a.o")
    assert result.returncode == 0 and "unused" in result.stderr


def test_a_failed_build_names_the_missing_library(checkout):
    (checkout / "a.c").write_text("#include <absent.h>\n")
    result = make(checkout, "build/obj/a.o", "COMMAND_PACKAGES=libabsent")
    assert result.returncode and result.stderr.count("pkg-config cannot find") == 1
    assert "libabsent: run make build-packages" in result.stderr


def test_the_arm64_libraries_go_inside_the_checkout(checkout):
    write_script(checkout / "bin/grep", "true")  # any system passes for Debian
    write_script(checkout / "tools/install-arm64-libraries.sh", 'mkdir -p "$1/here"; false')
    make(checkout, "test-build-arm64", "ARM64_CC=true", PATH=f"bin:{os.environ['PATH']}")
    assert (checkout / ".tools/arm64/here").exists()


def test_check_runs_every_program_and_shows_only_failures(checkout):
    for name, status in [("test_a", 1), ("test_b", 0)]:
        write_script(checkout / f"tests/unit/{name}.c", "")
        write_script(checkout / f"build/tests/{name}", f"echo said by {name}; exit {status}")
    (checkout / "mk/own.mk").write_text("build/tests/test_a build/tests/test_b: ;\n")
    result = make(checkout, "check", "JOBS=1")
    assert result.returncode and result.stdout == "said by test_a\nFAIL test_a\nok   test_b\n"


@pytest.mark.parametrize("has_packages", [False, True])
def test_torch_and_llama_cpp_share_a_new_environment(tmp_path, has_packages):
    write_script(tmp_path / "bin/uname", "echo Linux x86_64")
    write_script(tmp_path / "bin/micromamba", 'mkdir -p "$6/lib"; echo "$@" > "$6/asked"')
    if has_packages:
        write_script(tmp_path / ".tools/venv/installed-requirements.txt", "")
    environment = {"PATH": f"bin:{os.environ['PATH']}"}
    for what in ["torch", "llama.cpp"]:
        result = run(ROOT / "tools/install-conda.sh", what, "7", cwd=tmp_path, env=environment)
        assert result.returncode == 0, result.stderr
    asked = (tmp_path / ".tools/llama.cpp-7/asked").read_text()
    assert "llama.cpp=7=cpu" in asked and ("pytorch=" in asked) != has_packages
    assert (tmp_path / ".tools/venv/installed-requirements.txt").exists() == has_packages


def test_choosing_no_stage_is_an_error():
    result = run(sys.executable, "tools/run_tests.py", "--only", "misspelt", cwd=ROOT)
    assert result.returncode == 2 and "no stage's name contains misspelt" in result.stderr


def test_stopping_the_runner_stops_its_stages(tmp_path):
    os.mkfifo(tmp_path / "alive")
    write_script(tmp_path / "make", "exec sleep 60 >alive")
    command = [sys.executable, ROOT / "tools/run_tests.py", "--only", "layers"]
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with (
        subprocess.Popen(command, cwd=tmp_path, env=environment) as runner,
        open(tmp_path / "alive") as stage,
    ):
        time.sleep(0.5)  # for the runner to note the stage's process
        runner.terminate()
        assert select.select([stage], [], [], 20)[0], "the stage outlived the runner"


@pytest.mark.parametrize(
    "prompt",
    [
        'It\'s "$HOME", $5 or $$, `touch ran` $(shell touch ran) $(touch ran); # 世界 \\ % a=b',
        "--help\nis a flag $(",
    ],
)
def test_make_run_passes_text_untouched(tmp_path, prompt):
    (tmp_path / "Makefile").write_text(f"BUILD := build\nall:\ninclude {ROOT}/mk/setup.mk\n")
    write_script(tmp_path / "tools/install-packages.sh", "true")
    write_script(tmp_path / "build/lathe", 'printf "<%s>" "$@"; cat')
    model = "my $models/it's.gguf"
    environment = {"PATH": os.environ["PATH"]}
    command = ["make", "run", f"MODEL={model}", f"PROMPT={prompt}"]
    result = run(*command, cwd=tmp_path, env=environment, input="the rest of a piped script")
    assert (result.stdout, result.stderr) == (f"<run><--><{model}><{prompt}>", "")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("user_id", "programs", "status", "message"),
    [
        (0, ["apt-get"], 0, "Missing: libjson-c-dev. Installing with apt-get.\n"),
        (1000, ["apt-get", "sudo"], 0, "Missing: libjson-c-dev. Installing with sudo apt-get.\n"),
        (1000, ["apt-get"], 1, "As root, run this, then try again: apt-get install libjson-c-dev"),
        (501, ["brew"], 0, "Missing: json-c. Installing with brew.\n"),
        (0, [], 1, "equivalents of these Debian packages, then try again: libjson-c-dev\n"),
    ],
)
def test_missing_package(tmp_path, user_id, programs, status, message):
    scripts = {
        "cc": "true",
        "id": f"echo {user_id}",
        "pkg-config": '[ "$2" != json-c ] || [ -e installed ]',
        "apt-get": '[ "$1" = update ] || echo "$@" > installed',
        "brew": '[ "$2" = pkgconf ] || echo "$@" > installed',
        "sudo": ': > used-sudo; "$@"',
    }
    folder = tmp_path / "bin"
    for name in ["cc", "id", "pkg-config", *programs]:
        write_script(folder / name, scripts[name])
    for name in ["env", "paste"]:
        (folder / name).symlink_to(shutil.which(name))
    install = [ROOT / "tools/install-packages.sh", "build"]
    result = run(*install, cwd=tmp_path, env={"PATH": str(folder)})
    assert result.returncode == status
    assert message in result.stderr
    assert (tmp_path / "used-sudo").exists() == ("sudo" in programs)
    if status == 0:
        package = "json-c" if "brew" in programs else "libjson-c-dev"
        assert (tmp_path / "installed").read_text().endswith(f" {package}\n")
        assert run(*install, cwd=tmp_path, env={"PATH": str(folder)}).stderr == ""


@pytest.mark.parametrize(
    ("source", "header", "is_allowed"),
    [
        ("engine/a.c", "plan/b.h", True),
        ("plan/a.c", "engine/b.h", False),
        ("plan/a.c", "../engine/b.h", False),
        ("cli/a.c", "base/b.h", True),
        ("cli/a.c", "engine/b.h", False),
        ("hub/a.c", "server/b.h", False),
        ("backends/cuda/a.cu", "backends/cpu/b.h", False),
    ],
)
def test_layer_check(tmp_path, source, header, is_allowed):
    write_script(tmp_path / source, f'#include "{header}"')
    write_script(tmp_path / header.removeprefix("../"), "")
    result = run(sys.executable, ROOT / "tools/check_layers.py", tmp_path)
    assert (result.returncode == 0) == is_allowed
    assert (f"may not include {header}" in result.stderr) != is_allowed
