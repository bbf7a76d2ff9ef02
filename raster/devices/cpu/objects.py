"""Kernels as machine code. Numba compiles them; loading one needs only LLVM, which imports far sooner."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import __version__ as LLVMLITE
from llvmlite import binding as llvm

from raster.devices import disk

_EMITTING_CODE = (
    "codegen/numba/emit/*.py",
    "codegen/kernel.py",
    "ir/dtypes.py",
    "ir/ops.py",
    "plan/arithmetic.py",
)

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


class Code(NamedTuple):
    address: int  # of the kernel's function
    engine: Any  # each kernel has its own, so its code is freed with it


def object_code(source: str) -> bytes:
    """The kernel's symbol, a zero byte, and its object file."""

    def compile() -> bytes:
        from raster.codegen.numba.emit.compiler import compile_kernel  # Numba is slow to import

        symbol, code = compile_kernel(source)
        return symbol.encode() + b"\0" + code

    key = (source, processor(), disk.fingerprint(*_EMITTING_CODE))
    return disk.compiled("object", key, compiler, compile)


def load(source: str) -> Code:
    symbol, _, code = object_code(source).partition(b"\0")
    if b"__svml" in code:  # Intel's vector functions, which Numba loads where they are installed
        import_module("numba")
    if b"__extenddftf2" in code:  # ARM's long double is done in software, which LLVM would not find
        llvm.load_library_permanently("libgcc_s.so.1")
    engine = _engine("")
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return Code(engine.get_function_address(symbol.decode()), engine)


def permanent(assembly: str, *symbols: str) -> list[int]:
    """The addresses of functions in LLVM's text, compiled as it stands and never freed."""
    engine = _engine(assembly)
    addresses = [engine.get_function_address(symbol) for symbol in symbols]
    engine.detach()
    return addresses


def _engine(assembly: str) -> Any:
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0, jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(assembly), machine)


@cache
def processor() -> disk.Key:
    """All that decides which instructions a kernel may hold."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on every platform, and then goes by the name
        features = ""
    overrides = [os.environ.get(f"NUMBA_{name}") for name in ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX")]
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features, overrides


def has_wide_vectors() -> bool:
    return "+avx512f" in str(processor()[2]).split(",")


@cache
def compiler() -> disk.Key:
    """Numba's version and settings, without importing it."""
    spec: Any = find_spec("numba")
    version = Path(spec.origin).with_name("_version.py").read_bytes()
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    return version, LLVMLITE, llvm.llvm_version_info, settings
