#!/usr/bin/env bash
# Builds Kompute's Python module, kp, into a virtual environment: tools/build_kp.sh VENV TOOLS
# TOOLS is a folder for conda-forge's packages, and must stay. Needs micromamba and a C++ compiler.
set -euo pipefail
bin=$(cd "$1/bin" && pwd)
tools=$(cd "$(dirname "$2")" && pwd)/$(basename "$2")

for program in micromamba c++; do
    command -v "$program" >/dev/null || { echo "Building kp needs $program on the PATH." >&2; exit 1; }
done
micromamba create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
    "cmake<4" fmt glslang libvulkan-headers libvulkan-loader
# Built with the pybind11 that kp asks for, it garbles NumPy 2's arrays.
"$bin/python" -m pip install --quiet setuptools wheel pybind11==2.13.6

# Left to itself, the build would clone its dependencies from GitHub.
for option in USE_BUILT_IN_FMT USE_BUILT_IN_PYBIND11 USE_BUILT_IN_VULKAN_HEADER INSTALL; do
    export "KOMPUTE_OPT_$option=OFF"
done
export KOMPUTE_OPT_DISABLE_VULKAN_VERSION_CHECK=ON KOMPUTE_OPT_DISABLE_VK_DEBUG_LAYERS=ON
export KOMPUTE_PYTHON_NUM_PARALLEL_THREADS=2 CXXFLAGS="-DFMT_HEADER_ONLY -w"
export CMAKE_PREFIX_PATH="$tools" PATH="$tools/bin:$PATH"
# Its setup.py fails to tell CMake which Python it is for.
export CMAKE_TOOLCHAIN_FILE="$tools/python.cmake"
echo "set(PYTHON_EXECUTABLE \"$bin/python\" CACHE FILEPATH \"\")" >"$CMAKE_TOOLCHAIN_FILE"
pybind11_DIR=$("$bin/python" -m pybind11 --cmakedir)
export pybind11_DIR
# With its dependencies it would replace NumPy 2 by NumPy 1.
"$bin/python" -m pip install --quiet --no-deps --no-build-isolation --no-cache-dir kp==0.9.0
ln -sf "$tools/bin/glslang" "$bin/glslang"
