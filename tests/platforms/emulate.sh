#!/usr/bin/env bash
# Other platforms on x86-64 Debian: Linux arm64 under QEMU, and Windows under Wine.
#
#   emulate.sh                     The smoke suite on both, side by side
#   emulate.sh arm|windows ARGS    That platform's Python, with these arguments
#   emulate.sh obstacle            Prints why the emulators cannot be had here, if they cannot
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
home=${EMULATORS:-$root/build/platforms}
PYTHON_VERSION=3.12

missing_packages() {
    command -v qemu-aarch64-static >/dev/null || echo qemu-user-static
    command -v wine >/dev/null || echo wine wine64
}

obstacle() {
    if [ "$(uname -sm)" != "Linux x86_64" ]; then
        echo "the emulators need x86-64 Linux"
    elif ! command -v micromamba >/dev/null; then
        echo "micromamba is needed, to fetch each platform's Python"
    elif [ -n "$(missing_packages)" ] && ! { [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; }; then
        echo "these Debian packages are needed, and only root can install them:" $(missing_packages)
    fi
}

install_emulators() {
    if [ -n "$(obstacle)" ]; then
        echo "Cannot emulate: $(obstacle)." >&2
        exit 1
    elif [ -n "$(missing_packages)" ]; then
        apt-get -qq update
        DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $(missing_packages) >/dev/null
    fi
}

# The project's dependencies, and what its ordinary tests import first.
requirements() {
    python3 -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        <"$root/pyproject.toml"
    printf '%s\n' pytest hypothesis colorama
}

# Arguments: conda's name for the platform, and packages beside Python.
fetch_python() {
    CONDA_OVERRIDE_GLIBC=2.36 micromamba create --quiet --yes --prefix "$prefix" --platform "$1" \
        --override-channels --channel conda-forge "python=$PYTHON_VERSION" "${@:2}"
}

# Arguments: the folder, and the platform's wheel tags.
fetch_wheels() {
    requirements >"$prefix/requirements.txt"
    python3 -m pip install --quiet --disable-pip-version-check --no-compile --only-binary :all: --upgrade \
        --python-version $PYTHON_VERSION --target "$1" $(printf -- '--platform %s ' "${@:2}") \
        --requirement "$prefix/requirements.txt"
}

# The launcher poses as `sys.executable`, so that worker processes start with no binfmt registration.
# OpenBLAS would obey variables that name the host's processor.
install_arm() {
    fetch_python linux-aarch64 sysroot_linux-aarch64=2.28 libstdcxx
    fetch_wheels "$prefix/lib/python$PYTHON_VERSION/site-packages" manylinux{_2_28,_2_27,2014}_aarch64
    cat >"$prefix/bin/launcher" <<END
#!/bin/sh
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE
exec qemu-aarch64-static -cpu "\${QEMU_CPU:-neoverse-n1}" -L "$prefix/aarch64-conda-linux-gnu/sysroot" \\
    -E LD_LIBRARY_PATH="$prefix/lib" -0 "\$0" "$prefix/bin/python$PYTHON_VERSION" "\$@"
END
    chmod +x "$prefix/bin/launcher"
}

# On a Linux host micromamba also makes `lib`, which Wine would confuse with `Lib`.
install_windows() {
    fetch_python win-64
    rm -rf "${prefix:?}/lib"
    fetch_wheels "$prefix/Lib/site-packages" win_amd64
}

run_arm() {
    PYTHONPATH=$root "$prefix/bin/launcher" "$@"
}

# Microsoft's C runtime comes with this Python, and takes the place of Wine's. Wine 8 crashes in the WMI queries
# of the `platform` module, and gives Python no usable handle for a stream that is a file, hence the pipe.
run_windows() {
    WINEPREFIX=$prefix/wine WINEDEBUG=-all WINEPATH="Z:$prefix/Library/bin" PYTHONPATH="Z:$root" \
        WINEDLLOVERRIDES="ucrtbase=n,b;wbemprox,winedbg.exe,mscoree,mshtml=" \
        wine "$prefix/python.exe" "$@" </dev/null 2>&1 | cat
}

python_on() {
    prefix=$home/$1
    local wanted=$(requirements; declare -f "install_$1")
    if [ "$(cat "$prefix/installed" 2>/dev/null)" != "$wanted" ]; then
        if [ -e "$prefix" ] && [ ! -e "$prefix/installed" ] && [ ! -e "$prefix.installing" ]; then
            echo "$prefix was not made by this script. Move it, or set EMULATORS to another folder." >&2
            exit 1
        fi
        mkdir -p "$home"
        touch "$prefix.installing"
        rm -rf "$prefix"
        "install_$1"
        echo "$wanted" >"$prefix/installed"
        rm "$prefix.installing"
    fi
    "run_$1" "${@:2}"
}

case ${1:-both} in
obstacle) obstacle ;;
arm | windows)
    install_emulators
    python_on "$@"
    ;;
both)
    install_emulators
    cd "$root"
    jobs=() status=0
    for platform in arm windows; do
        (python_on $platform -m tests.platforms 2>&1 | sed -u "s/^/[$platform] /") &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do wait "$job" || status=1; done
    exit $status
    ;;
*)
    sed -n '2,6s/^# \?//p' "$0" >&2
    exit 2
    ;;
esac
