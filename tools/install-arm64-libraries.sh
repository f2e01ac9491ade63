#!/bin/sh
# Unpacks Debian's ARM64 builds of what the conformance suite links into the folder given. It keeps
# package lists of its own, so the system gains no second architecture.
set -eu
mkdir -p "$1/lists/partial"
cd "$1"
apt_arm64() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User= \
        -o Dir::State::Lists="$PWD/lists" -o Dir::State::Status=/dev/null -o Dir::Cache="$PWD" "$@"
}
apt_arm64 update
apt_arm64 download libcmocka0 libcmocka-dev libutf8proc-dev
for package in *.deb; do dpkg-deb --extract "$package" .; done
rm -rf lists ./*.deb ./*.bin
touch installed
