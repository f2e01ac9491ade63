#!/bin/sh
# Installs the system packages that are missing for `build`, or for `test`, saying so first.
set -eu
purpose=$1

has_program() { command -v "$1" >/dev/null 2>&1; }
need_program() { has_program "$1" || echo "$2"; }
need_library() { pkg-config --exists "$1" 2>/dev/null || echo "$2"; }

# Releases of these tools disagree on layout and warnings, so version 14 is preferred.
need_clang_tool() {
    has_program "$1-14" && return
    if apt-cache show "$1-14" 2>/dev/null | grep -q '^Filename:'; then
        echo "$1-14"
    else
        need_program "$1" "$1"
    fi
}

list_missing() {
    compiler=${CC:-cc}
    echo '#include <stdio.h>' | $compiler -E - >/dev/null 2>&1 || echo build-essential
    need_program pkg-config pkg-config
    need_library json-c libjson-c-dev
    need_library libpcre2-8 libpcre2-dev
    need_library libutf8proc libutf8proc-dev
    need_library libxxhash libxxhash-dev
    need_library libcurl libcurl4-openssl-dev
    need_library libcrypto libssl-dev
    need_library libedit libedit-dev
    need_library libevent_pthreads libevent-dev
    if has_program apt-get && [ ! -s /etc/ssl/certs/ca-certificates.crt ]; then
        echo ca-certificates
    fi
    [ "$purpose" = test ] || return 0
    need_program g++ g++
    if [ "$(uname -m)" = x86_64 ] && has_program apt-get; then
        need_program aarch64-linux-gnu-gcc 'gcc-aarch64-linux-gnu libc6-dev-arm64-cross'
        need_program qemu-aarch64 qemu-user
    fi
    need_library cmocka libcmocka-dev
    need_clang_tool clang-format
    need_clang_tool clang-tidy
    python3 -c 'import ensurepip' 2>/dev/null || echo python3-venv
}

missing_packages() { list_missing | paste -s -d ' ' -; }

give_up() {
    echo "$1" >&2
    exit 1
}

missing=$(missing_packages)
[ -n "$missing" ] || exit 0
has_program apt-get ||
    give_up "Install your system's equivalents of these Debian packages, then try again: $missing"

as_root=
if [ "$(id -u)" != 0 ]; then
    has_program sudo || give_up "As root, run this, then try again: apt-get install $missing"
    as_root=sudo
fi

echo "Missing: $missing. Installing with ${as_root:+sudo }apt-get." >&2
# One unreachable source fails the update, though the others may hold all that is needed.
$as_root apt-get update -qq >&2 </dev/null || true
# Asked again, now that apt knows what it offers. The list is meant to split into words.
# shellcheck disable=SC2046
$as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends $(missing_packages) >&2 </dev/null

missing=$(missing_packages)
[ -z "$missing" ] || give_up "Still not usable after installing: $missing. Check CC and PKG_CONFIG_PATH."
