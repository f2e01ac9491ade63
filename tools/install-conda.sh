#!/bin/sh
# What the tests take from conda-forge, if micromamba is there.
#   install-conda.sh torch|llama.cpp LLAMA_CPP_VERSION
set -eu
command -v micromamba >/dev/null || exit 0
llama_cpp="llama.cpp=$2=cpu*"
llama_cpp_home=.tools/llama.cpp-$2

create() {
    folder=$1
    shift
    echo "Installing $* from conda-forge into $folder." >&2
    rm -rf "$folder"
    micromamba create --yes --quiet --no-pyc --prefix "$PWD/$folder" --override-channels \
        --channel conda-forge "$@"
    # No test uses headers, manuals, OpenMP's debuggers, or MKL for Fortran, TBB and clusters.
    (cd "$folder" && rm -rf include share/doc share/man lib/libarcher* lib/libompd* \
        lib/libmkl_*ilp64* lib/libmkl_gf_* lib/libmkl_tbb_* lib/libmkl_scalapack_*)
    # Bytecode comes back for the few modules that are imported.
    find "$folder" -name __pycache__ -prune -exec rm -rf {} +
    touch "$folder/installed"
}

case $1 in
torch)
    # There, PyPI's torch brings 4 GB of GPU libraries. llama.cpp comes along to share MKL.
    [ "$(uname -sm)" = "Linux x86_64" ] || exit 0
    [ ! -e .tools/venv/installed ] && [ ! -e .tools/venv/installed-requirements.txt ] || exit 0
    create .tools/venv python=3.11 'pytorch=2.13.0=cpu_mkl*' "$llama_cpp"
    # Their symbols take 150 MB. Each file is replaced, as it is a link into micromamba's cache.
    find .tools/venv -maxdepth 2 -type f -size +8M \( -name 'libtorch*' -o -name 'libdnnl*' -o \
        -name 'libstdc++*' -o -name '*python3*' \) \
        -exec sh -c 'strip --strip-unneeded -o "$1.new" "$1" && mv "$1.new" "$1"' - {} \;
    rm -rf "$llama_cpp_home"
    ln -s venv "$llama_cpp_home"
    ;;
llama.cpp) [ -e "$llama_cpp_home/installed" ] || create "$llama_cpp_home" "$llama_cpp" ;;
esac
