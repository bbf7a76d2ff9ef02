"""An application's own Kompute shader and raster's kernels, taking turns on the same kp tensors.

Needs `make kompute`.
"""

import subprocess
import sysconfig
import tempfile
from pathlib import Path
from shutil import which

import kp
import numpy as np

import raster as rs

HEIGHT, WIDTH = 48, 64
GAMMA = """
#version 450
layout(local_size_x = 64) in;
layout(binding = 0) buffer Pixels { float pixels[]; };
void main() { pixels[gl_GlobalInvocationID.x] = sqrt(pixels[gl_GlobalInvocationID.x]); }
"""


def compiled(source):
    glslang = which("glslang", path=sysconfig.get_path("scripts")) or "glslang"
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "shader.spv")
        command = [glslang, "--stdin", "-S", "comp", "--target-env", "vulkan1.1", "--quiet", "-o", output]
        subprocess.run(command, input=source, text=True, check=True)
        return output.read_bytes()


manager = kp.Manager()


@rs.jit(device=manager)
def to_planes(interleaved, planes):  # kp tensors are flat, so give them their shapes
    planes.reshape(3, HEIGHT, WIDTH)[...] = interleaved.reshape(HEIGHT, WIDTH, 3).transpose(2, 0, 1)


@rs.jit(device=manager)
def brightness(planes):
    return rs.mean(planes.reshape(3, -1), axis=1)


photo = np.random.default_rng(0).random((HEIGHT, WIDTH, 3), np.float32)
interleaved, planes = manager.tensor(photo), manager.tensor(np.zeros_like(photo))
gamma = manager.algorithm([planes], compiled(GAMMA), (photo.size // 64, 1, 1))

manager.sequence().eval(kp.OpTensorSyncDevice([interleaved]))
to_planes(interleaved, planes)  # raster, in place
manager.sequence().eval(kp.OpAlgoDispatch(gamma))  # the application
means = brightness(planes)  # raster again: a new kp tensor
manager.sequence().eval(kp.OpTensorSyncLocal([means]))

np.testing.assert_allclose(means.data(), np.sqrt(photo).mean(axis=(0, 1)), rtol=1e-5)
print("mean brightness of each channel:", means.data())
