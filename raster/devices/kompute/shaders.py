"""A kernel's GLSL as SPIR-V for Vulkan 1.1 with no optional feature, which is all that kp enables."""

import shutil
import sysconfig
from functools import cache, partial
from pathlib import Path

from raster.codegen.sources import kernel_file
from raster.devices import disk
from raster.devices.kompute.pairs import without_int64
from raster.devices.vulkan.glslang import run_program
from raster.errors import DeviceError, UnsupportedError


def spirv(source: str) -> bytes:
    """From the disk cache if it is there."""
    source += kernel_file("vk_kernels/pairs.glsl")
    key = (source, disk.fingerprint("devices/kompute/*.py"))
    return disk.compiled(
        "spirv", key, lambda: Path(find_glslang()).stat().st_mtime_ns, partial(_compile, source)
    )


@cache
def find_glslang() -> str:
    """The compiler that 'vulkan' uses writes only for Vulkan 1.3."""
    beside_python = shutil.which("glslang", path=sysconfig.get_path("scripts"))
    program = beside_python or shutil.which("glslang") or shutil.which("glslangValidator")
    if program is None:
        raise UnsupportedError(
            "'kompute' needs glslang on the PATH: `make kompute` in the checkout installs it"
        )
    return program


def _compile(source: str) -> bytes:
    program = find_glslang()
    try:
        module = run_program(program, source, ("--target-env", "vulkan1.1", "--keep-uncalled"))
    except RuntimeError as error:
        raise DeviceError(f"glslang refused a shader: {str(error).strip()}") from None
    return without_int64(module)
