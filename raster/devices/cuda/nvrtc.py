"""CUDA source to a cubin. Needs no GPU."""

from functools import partial
from typing import Any

from raster.devices import disk
from raster.errors import DeviceError, UnsupportedError

INSTALL = "install rasterloop[cuda13], or rasterloop[cuda12] for a driver older than 580"


def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call is what loads it
    except (ImportError, RuntimeError, OSError) as error:
        raise UnsupportedError(f"the CUDA compiler NVRTC is missing; {INSTALL}") from error
    return nvrtc


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise DeviceError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]


def installed() -> bool:
    try:
        _library()
    except UnsupportedError:
        return False
    return True


def version() -> tuple[int, ...]:
    return _checked(_library().nvrtcVersion())


def architectures() -> list[int]:
    """The compute capabilities that it can compile for, such as 90."""
    return list(_checked(_library().nvrtcGetSupportedArchs())[0])


def cubin(source: str, capability: int, fresh: bool = False) -> bytes:
    """From the disk cache if it is there, unless `fresh`."""
    key = (source, _options(capability))
    return disk.compiled("cubin", key, version, partial(compile_cubin, source, capability), fresh)


def _options(arch: str | int) -> list[str]:
    """Arithmetic is IEEE: no fast math, and subnormals are kept."""
    arch = arch if str(arch).startswith("sm_") else f"sm_{arch}"
    arch = "sm_90a" if arch == "sm_90" else arch  # the same chips, with their own instructions
    return [f"-arch={arch}", "-std=c++17", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"]


def compile_cubin(source: str, arch: str | int) -> bytes:
    """`arch` is "sm_90", or 90."""
    nvrtc, options = _library(), _options(arch)
    if isinstance(arch, int) and arch not in (known := architectures()):
        raise UnsupportedError(
            f"NVRTC {version()[0]} compiles for sm_{min(known)} to sm_{max(known)}, not sm_{arch}; "
            "rasterloop[cuda12] has the older architectures and rasterloop[cuda13] the newer"
        )
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"raster_kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            text = log.rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"NVRTC could not compile a kernel for {arch} ({status.name}):\n{text}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get_contents: Any) -> bytes:
    contents = bytearray(_checked(get_size(program))[0])
    _checked(get_contents(program, contents))
    return bytes(contents)
