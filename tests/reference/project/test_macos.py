"""Builds the tree for Apple silicon with Zig's compiler, which carries macOS's libc headers and the
list of what libSystem exports. Nothing is run. The other libraries are stubs that export what
their Linux builds do, so a call that macOS lacks fails the link."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

pytestmark = pytest.mark.full
# The headers of each package. Their own folder cannot be used, as it also holds glibc's.
HEADERS = {
    "json-c": ["json-c"],
    "libpcre2-8": ["pcre2.h"],
    "libutf8proc": ["utf8proc.h"],
    "libxxhash": ["xxhash.h"],
    "zlib": ["zlib.h", "zconf.h"],
    "libcurl": ["curl"],
    "libcrypto": ["openssl"],
    "libedit": ["histedit.h"],
    "libmicrohttpd": ["microhttpd.h"],
    "cmocka": ["cmocka.h"],
}


def output(*command):
    return subprocess.check_output(command, text=True).strip()


def write_package(folder, package):
    """In a prefix of its own, as Homebrew has it, so that a flag left out of the Makefile shows."""
    prefix = folder / package
    prefix.mkdir()
    system = Path("/usr/include")
    for name in HEADERS[package]:
        for found in [system / name, system / output("cc", "-print-multiarch") / name]:
            for header in found.glob("*.h") if found.is_dir() else filter(Path.exists, [found]):
                link = prefix / header.relative_to(found.parent)
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(header)
    name = output("pkg-config", "--libs-only-l", package).split()[0].removeprefix("-l")
    library = output("cc", f"-print-file-name=lib{name}.so")
    symbols = output("nm", "-D", "--defined-only", "-j", library).split()
    listed = ", ".join(sorted({"_" + symbol.split("@")[0] for symbol in symbols}))
    (prefix / f"lib{name}.tbd").write_text(
        "--- !tapi-tbd\ntbd-version: 4\ntargets: [ arm64-macos ]\n"
        f"install-name: '/opt/homebrew/lib/lib{name}.dylib'\n"
        f"exports:\n  - targets: [ arm64-macos ]\n    symbols: [ {listed} ]\n...\n"
    )
    (folder / f"{package}.pc").write_text(
        f"Name: {package}\nDescription: stub\nVersion: 0\n"
        f"Cflags: -I{prefix}\nLibs: -L{prefix} -l{name}\n"
    )


@pytest.mark.skipif(sys.platform == "darwin", reason="on a Mac, the ordinary build is this check")
def test_the_tree_builds_for_apple_silicon(tmp_path):
    ziglang = pytest.importorskip("ziglang", reason="needs tests/requirements-full.txt")
    zig = Path(ziglang.__file__).with_name("zig")
    for package in HEADERS:
        write_package(tmp_path, package)
    build = tmp_path / "build"
    settings = {
        "BUILD": build,
        "CC": f"{zig} cc -target aarch64-macos -fno-sanitize=undefined",
        "CXX": f"{zig} c++ -target aarch64-macos -fno-sanitize=undefined",
        "AR": f"{zig} ar --format=darwin",
        "CFLAGS": "-O0",
        "NVCC": "",
        "MLX_HOME": "",
        "STATIC_LIBRARY": "",  # it needs Apple's own linker
        # Zig takes a processor's name where other compilers take an architecture's.
        "FLAGS_neon": "-mcpu=apple_m1",
        "FLAGS_i8mm": "-mcpu=apple_m2",
    }
    mlx = [path.relative_to(ROOT).with_suffix(".o") for path in ROOT.glob("src/backends/mlx/*.c")]
    targets = ["test-programs", *(build / "obj" / path for path in mlx)]
    result = subprocess.run(
        ["make", "-k", "-j2", *targets, *(f"{k}={v}" for k, v in settings.items())],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"], "HOME": tmp_path, "PKG_CONFIG_LIBDIR": tmp_path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    for name in ["lathe", "liblathe.dylib", "examples/two_chats", "tests/test_backends"]:
        assert (build / name).read_bytes()[:8].hex() == "cffaedfe0c000001"  # Mach-O, for ARM64
