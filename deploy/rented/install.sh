#!/bin/sh
# Runs on the host, for start.sh: install ./code into ./venv, which borrows the image's packages.
# The image is left as it is, and its torch, built for its driver, is never replaced.
set -eu
commit=$1 python=$2 extras=$3 wheels=$4

fail() {
    echo "error: $*" >&2
    exit 2
}

has_torch() {
    "$1" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' 2>/dev/null
}

if [ -z "$python" ]; then # ssh starts no login shell, so an image's environment is often not on PATH
    for python in python3 python /venv/main/bin/python /opt/conda/bin/python; do
        has_torch "$python" && break
    done
fi
has_torch "$python" || fail "found no Python with torch on this host; name one with --python"

wanted="$commit $python $extras"
if [ -f venv/installed ] && [ "$(cat venv/installed)" = "$wanted" ]; then
    echo "this commit is installed already"
    exit 0
fi
command -v "${CXX:-c++}" >/dev/null || fail "this host has no C++ compiler; apt-get install g++"

# --system-site-packages would miss the packages of an image that keeps them in a venv of its own.
"$python" -m venv --without-pip venv
site=$(venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
"$python" -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' \
    >"$site/image.pth"
"$python" -c 'import importlib.metadata as m; print("torch==" + m.version("torch"))' \
    >venv/constraints.txt

install() {
    venv/bin/python -m pip install --quiet --disable-pip-version-check -c venv/constraints.txt \
        ${wheels:+--no-index --find-links "$wheels"} "$@" ||
        fail "pip could not install beside $(cat venv/constraints.txt), for the reason above"
}
echo "installing beside $(cat venv/constraints.txt), and building the tokenizer's core"
install 'setuptools>=77' 'pybind11>=2.12'
install --no-build-isolation "./code${extras:+[$extras]}"
echo "$wanted" >venv/installed
