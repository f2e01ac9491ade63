"""`make install` and `make package`, and programs built against the library as a user's would be."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pexpect
import pytest
from byte_models import SCRIPT_TEXT, write_model
from conftest import BUILD, ROOT
from mock_hub import install, ollama_model
from serving import PATIENCE

ON_MACOS = sys.platform == "darwin"
# The program that the manual shows.
STORY = re.search(r"```c\n(.*?)```", (ROOT / "docs/c-api.md").read_text(), re.DOTALL)[1]
# These are names of functions inside the library too.
CLASHES = "int buffer_free = 1, memory_available = 2;\n"
PROGRAMS = """
add_executable(shared story.c)
target_link_libraries(shared PRIVATE lathe::lathe)
add_executable(static story.c)
target_link_libraries(static PRIVATE lathe::static)
"""


def run(*command, env=None, cwd="/", status=0):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "MFLAGS"))}
    result = subprocess.run(
        command,
        cwd=cwd,
        env=inherited | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def make(*arguments, **options):
    """With the build as it stands, whatever it was made with."""
    build = os.path.relpath(BUILD, ROOT)
    return run("make", "-s", "-o", "all", f"BUILD={build}", *arguments, cwd=ROOT, **options)


def need(program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.gguf", scripted=True)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    make("package", f"PACKAGES={folder}")
    return folder


@pytest.fixture(scope="module")
def prefix(packages, tmp_path_factory):
    """The archive, unpacked and renamed."""
    folder = tmp_path_factory.mktemp("unpacked")
    run("tar", "-xzf", next(packages.glob("*.tar.gz")), "-C", folder)
    return next(folder.iterdir()).rename(folder / "moved")


def check_command(command, model):
    assert (
        run(command, "run", model, "Count", "--temperature", "0").stdout.strip("\n") == SCRIPT_TEXT
    )


def check_cmake_project(folder, model, opening, *options):
    need("cmake")
    folder = folder / "my project"
    folder.mkdir()
    (folder / "story.c").write_text(STORY + CLASHES)
    head = "cmake_minimum_required(VERSION 3.16)\nproject(story C)\n"
    (folder / "CMakeLists.txt").write_text(head + opening + PROGRAMS)
    run("cmake", "-S", folder, "-B", folder / "build", *options)
    run("cmake", "--build", folder / "build")
    for program in ["shared", "static"]:
        assert run(folder / "build" / program, model).stdout == SCRIPT_TEXT


def test_the_archive_runs_a_model_anywhere(prefix, model):
    check_command(prefix / "bin/lathe", model)


def test_the_deb_names_its_libraries_and_runs_a_model(packages, model, tmp_path):
    need("dpkg-shlibdeps")
    deb = next(packages.glob("*.deb"))
    run("dpkg-deb", "--extract", deb, tmp_path)
    check_command(tmp_path / "usr/bin/lathe", model)
    depends = re.findall(r"(?:^|, )([\w.+-]+)", run("dpkg-deb", "--field", deb, "Depends").stdout)
    provided = run("dpkg-query", "--listfiles", *depends).stdout
    needed = re.findall(r"NEEDED +(\S+)", run("objdump", "-p", tmp_path / "usr/bin/lathe").stdout)
    assert len(needed) > 8 and all(f"/{name}\n" in provided for name in needed)
    listing = run("dpkg-deb", "--contents", deb).stdout.splitlines()
    assert {line.split()[1] for line in listing} == {"root/root"}


def test_install_and_uninstall(model, tmp_path):
    place = "/opt/it's A&B"
    root, settings = tmp_path / place[1:], [f"DESTDIR={tmp_path}", f"PREFIX={place}"]
    (root / "lib/lathe").mkdir(parents=True)
    (root / "lib/lathe/notes").touch()
    make("install", *settings)
    make("install", *settings)
    check_command(root / "bin/lathe", model)
    assert all(path.stat().st_mode & 0o066 == 0o044 for path in root.glob("*/**/*lathe*"))
    for plugin in ["liblathe-cuda.so", "liblathe-mlx.so"]:
        assert (root / "lib/lathe" / plugin).exists() == (BUILD / plugin).exists()
    if not ON_MACOS:
        unit = (root / "lib/systemd/system/lathe.service").read_text()
        assert f'ExecStart="{place}/bin/lathe" serve' in unit
    make("uninstall", *settings)
    assert files_in(root) == {"lib/lathe/notes"}


@pytest.mark.parametrize(
    ("settings", "folder"),
    [("PREFIX=~/.local", ".local"), ("PREFIX=~", "."), ("DESTDIR=~/stage PREFIX=", "stage")],
)
def test_a_folder_may_start_with_a_tilde(tmp_path, settings, folder):
    make("install", *settings.split(), env={"HOME": str(tmp_path)})
    assert "bin/lathe" in files_in(tmp_path / folder)


def test_the_libraries_export_the_header_and_nothing_else(prefix):
    header = re.sub(r"/\*.*?\*/", "", (prefix / "include/lathe.h").read_text(), flags=re.DOTALL)
    declared = set(re.findall(r"^(?!typedef)\w.*?\b(lathe_\w+)\(", header, re.MULTILINE))
    shared = (
        ["-g", prefix / "lib/liblathe.dylib"] if ON_MACOS else ["-D", prefix / "lib/liblathe.so"]
    )
    for library in [shared, ["-g", prefix / "lib/liblathe.a"]]:
        listed = run("nm", "--defined-only", *library).stdout
        assert set(re.findall(r"^\w+ \w _?(\S+)$", listed, re.MULTILINE)) == declared
    if not ON_MACOS:
        assert re.search(r"SONAME +liblathe.so.0\n", run("objdump", "-p", shared[1]).stdout)


@pytest.fixture(scope="module")
def story(prefix, tmp_path_factory):
    """Built with pkg-config."""
    folder = tmp_path_factory.mktemp("story")
    (folder / "story.c").write_text(STORY)
    where = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "lathe", env=where).stdout)
    run("cc", "story.c", *flags, f"-Wl,-rpath,{prefix}/lib", "-o", "story", cwd=folder)
    return folder / "story"


def test_pkg_config(story, model):
    assert run(story, model).stdout == SCRIPT_TEXT


def test_the_command_and_the_library_find_an_installed_plugin(prefix, story, model, tmp_path):
    """The scripted back end stands in for CUDA's. With this script it says "A"."""
    script = tmp_path / "script"
    script.write_bytes(b"".join(n.to_bytes(4, "little") for n in [0, 2, 65, 258]))
    env = {"SCRIPT_FILE": str(script), "SCRIPT_TRANSCRIPT": str(tmp_path / "transcript")}
    copy = shutil.copytree(prefix, tmp_path / "copy", symlinks=True)
    shutil.rmtree(copy / "lib/lathe", ignore_errors=True)
    (copy / "lib/lathe").mkdir()
    shutil.copy(BUILD / "liblathe-scripted.so", copy / "lib/lathe/liblathe-cuda.so")
    (tmp_path / "link").symlink_to(copy / "bin/lathe")
    arguments = ["run", model, "Hi", "--device", "cuda", "--temperature", "0"]
    assert run(tmp_path / "link", *arguments, env=env).stdout == "A\n"
    env["DYLD_LIBRARY_PATH" if ON_MACOS else "LD_LIBRARY_PATH"] = str(copy / "lib")
    assert run(story, model, env=env).stdout == "A"
    # Outside an installation, the folders above the program are not searched.
    (copy / "bin").rename(copy / "downloads")
    assert "liblathe-cuda.so" in run(copy / "downloads/lathe", *arguments, status=1).stderr


def test_find_package(prefix, model, tmp_path):
    opening = "find_package(lathe 0.1 REQUIRED)"
    check_cmake_project(tmp_path, model, opening, f"-DCMAKE_PREFIX_PATH={prefix}")


@pytest.mark.full
def test_fetch_content(model, tmp_path):
    """From a repository of the working tree, so that changes count before they are committed."""
    need("git")
    git = ["git", f"--git-dir={tmp_path}/lathe.git", f"--work-tree={ROOT}"]
    git += ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in [["init", "-b", "main"], ["add", "."], ["commit", "-m", "Test"]]:
        run(*git, *step, cwd=ROOT)
    opening = f"""include(FetchContent)
        FetchContent_Declare(lathe GIT_REPOSITORY file://{tmp_path}/lathe.git GIT_TAG main)
        FetchContent_MakeAvailable(lathe)"""
    check_cmake_project(tmp_path, model, opening, "-DCMAKE_BUILD_TYPE=Debug")


def test_the_unit_is_valid(tmp_path):
    need("systemd-analyze")
    make("install", f"PREFIX={tmp_path}")
    unit = tmp_path / "lib/systemd/system/lathe.service"
    assert "lathe.service" not in run("systemd-analyze", "verify", "--man=no", unit).stderr


def test_the_manual_and_the_completions_have_every_option(prefix, lathe):
    page = (prefix / "share/man/man1/lathe.1").read_text().replace("\\-", "-")
    sections = {text.split()[0]: text for text in page.split("\n.SS lathe ")[1:]}
    commands = re.findall(r"^  (\w+)  ", lathe("--help").stdout, re.MULTILINE)
    assert "serve" in commands and list(sections) == commands
    for command in commands:
        options = re.findall(r"^  (?:-\w,|   ) (--\S+)", lathe(command, "-h").stdout, re.MULTILINE)
        assert re.findall(r"\\fB(--[\w-]+)", sections[command]) == options
        assert re.findall(r"(?m)^--\S+", lathe("complete", command, "-").stdout) == options
    if shutil.which("groff"):
        assert run("groff", "-man", "-ww", "-z", prefix / "share/man/man1/lathe.1").stderr == ""


SHELLS = {
    "bash": ("bash --norc", "source {}/bash-completion/completions/lathe"),
    "zsh": ("zsh -f", "fpath+=({}/zsh/site-functions); autoload compinit; compinit -uD"),
    "fish": ("fish --private", "source {}/fish/vendor_completions.d/lathe.fish"),
}
COMPLETIONS = {
    "perp": "perplexity",
    "run --temp": "run --temperature",
    "run --device cu": "run --device cuda",
    "serve --kv-type=q": "serve --kv-type=q8",
    "run -n 5 mod": "run -n 5 model.gguf",
    "run model.gguf mod": "run model.gguf mod",
    "run --chat-template mod": "run --chat-template model.gguf",
    "convert a b --type q6": "convert a b --type q6_k",
    "rm tin": "rm tiny:1b",
    "run tiny:1": "run tiny:1b",
}


@pytest.mark.parametrize(
    "shell", ["bash", *(pytest.param(each, marks=pytest.mark.full) for each in ["zsh", "fish"])]
)
def test_completion_in_a_terminal(prefix, model, tmp_path, shell):
    need(shell)
    manifest = "manifests/registry.ollama.ai/library/tiny/1b"
    install(tmp_path / "ollama", manifest, *ollama_model(model.read_bytes()))
    # A stand-in passes completion on to the command, and shows any other line that is entered.
    stand_in = tmp_path / "lathe"
    stand_in.write_text(
        f'#!/bin/sh\n[ "$1" != complete ] || exec {prefix}/bin/lathe "$@"\necho "got <$*>"\n'
    )
    stand_in.chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    env |= {"OLLAMA_MODELS": str(tmp_path / "ollama"), "TERM": "vt100"}
    (tmp_path / ".local/share/fish/generated_completions").mkdir(parents=True)
    command, set_up = SHELLS[shell]
    with pexpect.spawn(
        command, cwd=model.parent, env=env, encoding="utf-8", timeout=PATIENCE
    ) as terminal:
        terminal.delaybeforesend = None
        terminal.sendline(set_up.format(prefix / "share") + "; lathe ready")
        terminal.expect("got <ready>")
        for typed, completed in COMPLETIONS.items():
            terminal.sendline(f"lathe {typed}\t")
            terminal.expect("got <(.*?)>")
            assert terminal.match[1] == completed
