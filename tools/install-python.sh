#!/bin/sh
# Installs a requirements file into .tools/venv, unless the same list is already installed.
set -eu
requirements=$1
installed=.tools/venv/installed-$(basename "$requirements")
cmp -s "$requirements" "$installed" && exit 0

echo "Installing $requirements into .tools/venv." >&2
uv=.tools/uv/bin/uv
if [ ! -x $uv ]; then
    python3 -m venv --clear .tools/uv
    .tools/uv/bin/pip install --quiet uv==0.13.15
fi
# The system's certificates, and not uv's own, so that it works behind a company's proxy.
export UV_SYSTEM_CERTS=1 UV_HTTP_TIMEOUT="${UV_HTTP_TIMEOUT:-300}"
[ -x .tools/venv/bin/python ] || $uv venv --quiet --clear --python '>=3.11' .tools/venv
$uv pip install --quiet --python .tools/venv --requirement "$requirements"
cp "$requirements" "$installed"
