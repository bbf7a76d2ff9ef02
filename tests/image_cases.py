"""Any array as a view of a Vulkan image, and a check of whole programs on such views."""

import random
from contextlib import nullcontext
from math import prod

import numpy as np
from harness import Guarded, compare, default_tolerance, raises_index_error

import raster as rs
from raster import reference
from raster.devices.vulkan.images import DTYPES
from raster.ir.program import as_program
from raster.runtime.prepared import forced_choice


def image(array):
    return rs.to_device(array, "vulkan", storage="image")


def in_image(array):
    """A Tensor of the same shape: a view of an image if the dtype allows. Its first axes are the channels."""
    if array.dtype.name not in DTYPES:
        return rs.to_device(array, "vulkan")
    shape = array.shape
    if array.ndim < 4:
        shape = (1, *shape, 1, 1, 1)[:4]
    return image(array.reshape(prod(shape[:-3]), *shape[-3:])).reshape(array.shape)


def check_on_images(program, arrays, seed=0, *, tolerance=None, choice=0, **options):
    """As harness.check, with each block of memory in an image of a random shape that its views ignore."""
    program, generator = as_program(program), random.Random(seed)
    expected, got = Guarded(arrays), Guarded(arrays)
    expects_fault = raises_index_error(lambda: reference.run(program, expected.arrays))
    wholes, tensors = [], {}
    for k, block in enumerate(got.blocks):
        names = [name for name, spot in got.spots.items() if spot.block == k]
        dtype = got.arrays[names[0]].dtype
        if dtype.name in DTYPES and all(got.arrays[name].dtype == dtype for name in names):
            wholes.append(_shaped_at_random(block.view(dtype), generator))
        else:
            wholes.append(rs.to_device(block, "vulkan"))
        for name in names:
            array, whole = got.arrays[name], wholes[k]
            strides = tuple(stride // array.itemsize for stride in array.strides)
            address = whole.address + got.spots[name].start
            tensors[name] = type(whole)("vulkan", whole.owner, address, array.shape, strides, array.dtype)
    with forced_choice(choice) if choice else nullcontext():
        executor = rs.Executor(program, "vulkan", **options)
        assert raises_index_error(lambda: (executor(**tensors), rs.synchronize())) == expects_fault
    for block, whole in zip(got.blocks, wholes, strict=True):
        block[...] = whole.numpy().reshape(-1).view(np.uint8)[: len(block)]
    tolerance = default_tolerance(program) if tolerance is None else tolerance
    compare(got, expected, program.written, tolerance, "images")


def _shaped_at_random(values, generator):
    plane = [generator.choice(sizes) for sizes in ((1, 3, 4, 5, 8), (1, 2, 4), (1, 4, 7))]
    if len(values) > 4096:
        plane[2] *= 64
    return image(np.resize(values, (-(-len(values) // prod(plane)), *plane)))
