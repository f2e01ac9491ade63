#!/bin/sh
# Installs the system packages that are missing for `build`, `test` or `test-full`, saying so first.
set -eu
purpose=$1

has_program() { command -v "$1" >/dev/null 2>&1; }
uses_homebrew() { ! has_program apt-get && has_program brew; }
# Each takes the thing needed, then its package on Debian, then on Homebrew.
name_package() { if uses_homebrew; then echo "${3:-$2}"; else echo "$2"; fi; }
need_program() { has_program "$1" || name_package "$@"; }
need_library() { pkg-config --exists "$1" 2>/dev/null || name_package "$@"; }
# Releases of these tools disagree on layout and warnings, so version 14 is preferred.
need_clang_tool() {
    has_program "$1-14" && return
    if apt-cache show "$1-14" 2>/dev/null | grep -q '^Filename:'; then
        echo "$1-14"
    else
        need_program "$1" "$1" llvm@14
    fi
}

has_compiler() { echo '#include <stdio.h>' | ${CC:-cc} -E - >/dev/null 2>&1; }

list_missing() {
    has_compiler || echo build-essential
    need_program pkg-config pkg-config pkgconf
    need_library json-c libjson-c-dev json-c
    need_library libpcre2-8 libpcre2-dev pcre2
    need_library libutf8proc libutf8proc-dev utf8proc
    need_library libxxhash libxxhash-dev xxhash
    need_library zlib zlib1g-dev zlib
    need_library libcurl libcurl4-openssl-dev curl
    need_library libcrypto libssl-dev openssl@3
    need_library libedit libedit-dev libedit
    need_library libmicrohttpd libmicrohttpd-dev libmicrohttpd
    if has_program apt-get && [ ! -s /etc/ssl/certs/ca-certificates.crt ]; then
        echo ca-certificates
    fi
    [ "$purpose" != build ] || return 0
    need_program g++ g++
    if [ "$(uname -m)" = x86_64 ] && has_program apt-get; then
        need_program aarch64-linux-gnu-gcc 'gcc-aarch64-linux-gnu libc6-dev-arm64-cross'
        need_program qemu-aarch64 qemu-user
    fi
    need_library cmocka libcmocka-dev cmocka
    need_program cmake cmake
    # For the chat page's tests. Ubuntu has Chromium only as a snap.
    if ! has_program chromium && grep -qx ID=debian /etc/os-release 2>/dev/null; then
        need_program chromium-headless-shell chromium-headless-shell
    fi
    if [ "$purpose" = test-full ]; then
        for program in git zsh fish; do need_program $program $program; done
    fi
    need_clang_tool clang-format
    need_clang_tool clang-tidy
    python3 -c 'import ensurepip' 2>/dev/null || name_package python3 python3-venv python
}

missing_packages() { list_missing | paste -s -d ' ' -; }

give_up() {
    echo "$1" >&2
    exit 1
}

install_with_apt() {
    as_root=
    if [ "$(id -u)" != 0 ]; then
        has_program sudo || give_up "As root, run this, then try again: apt-get install $missing"
        as_root=sudo
    fi
    echo "Missing: $missing. Installing with ${as_root:+sudo }apt-get."
    # One unreachable source fails the update, though the others may hold all that is needed.
    $as_root apt-get update -qq || true
    # Asked again, now that apt knows what it offers. The list is meant to split into words.
    # shellcheck disable=SC2046
    $as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends $(missing_packages)
}

install_with_homebrew() {
    has_compiler || give_up "Run this, then try again: xcode-select --install"
    echo "Missing: $missing. Installing with brew."
    brew install pkgconf
    # Asked again, now that pkg-config can see the libraries that come with macOS.
    missing=$(missing_packages)
    # shellcheck disable=SC2086
    [ -z "$missing" ] || brew install $missing
}

missing=$(missing_packages)
[ -n "$missing" ] || exit 0
if has_program apt-get; then
    install_with_apt >&2 </dev/null
elif has_program brew; then
    install_with_homebrew >&2 </dev/null
else
    give_up "Install your system's equivalents of these Debian packages, then try again: $missing"
fi

missing=$(missing_packages)
[ -z "$missing" ] || give_up "Still not usable after installing: $missing. Check CC and PKG_CONFIG_PATH."
