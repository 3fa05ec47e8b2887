#!/usr/bin/env bash
# Unpacks Debian's Python for Arm, and the wheels that the kernels' tests need, into the folder given. It needs no root.
set -euo pipefail
home=$(realpath -m "$1")
mkdir -p "$home"/{lists,archives}/partial "$home/root"
touch "$home/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=true
  -o Dir::State::lists="$home/lists" -o Dir::State::status="$home/status" -o Dir::Cache="$home" -o Dir::Cache::archives="$home/archives")
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends python3.11 libstdc++6
for package in "$home"/archives/*.deb; do dpkg -x "$package" "$home/root"; done

pip=("$2" -m pip install -q --target "$home/site" --upgrade --only-binary=:all: --python-version 3.11
  --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64)
"${pip[@]}" --no-deps torch==2.9.1  # pip would pick its dependencies for this machine
"${pip[@]}" -c constraints.txt numpy safetensors filelock typing_extensions sympy networkx jinja2 fsspec pytest hypothesis
"$2" -m compileall -q -j0 "$home/root/usr/lib/python3.11"  # which takes minutes under emulation
touch "$home/ready"
