"""Fixtures for the devices and compilers that this machine may or may not have.

RASTER_TEST_DEVICES=cuda,vulkan narrows the devices. RASTER_TEST_FULL=1 widens the samples.
With CI=true, a missing Vulkan device, kp or NVRTC fails the tests that need it instead of skipping them.
"""

import os
from functools import cache

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import pytest

from raster import RasterError, UnsupportedError
from raster.devices.vulkan.validation import validation_messages, validation_requested

pytest.register_assert_rewrite("harness", "long_run")

KINDS = ("reference", "cpu", "vulkan", "cuda")
IN_CI = os.environ.get("CI", "").lower() in ("true", "1")
NAMED = [name.strip() for name in os.environ.get("RASTER_TEST_DEVICES", "").split(",") if name.strip()]


def pytest_configure(config):
    # The tests keep their kernels apart from the user's, from one run to the next.
    os.environ["RASTER_CACHE_DIR"] = str(config.rootpath / ".pytest_cache" / "kernels")
    os.environ.pop("RASTER_CACHE_MB", None)
    # Before any test opens the device. In CI the layer is required: without it Vulkan refuses to open.
    if IN_CI or validation_layer_loads():
        os.environ.setdefault("RASTER_VULKAN_VALIDATION", "1")


def pytest_report_header():
    return f"Vulkan validation layer: {'on' if validation_requested() else 'off'}"


def validation_layer_loads():
    # Being listed is not enough: the layer may need a newer C++ library than the one already loaded.
    try:
        from raster.devices.vulkan import api, instance

        api.lib.vkDestroyInstance(instance._create_instance(validate=True), api.NULL)
    except RasterError:
        return False
    return True


@cache
def why_missing(name):
    """Why a device cannot be opened, or None if it can."""
    from raster.devices.registry import open_device

    try:
        if name != "reference":
            open_device(name)
    except UnsupportedError as error:
        return str(error)
    return None


def require(name):
    if NAMED and name not in NAMED:
        pytest.skip(f"RASTER_TEST_DEVICES leaves out {name}")
    if reason := why_missing(name):
        expected = name in NAMED or name == "cpu" or (IN_CI and name in ("vulkan", "kompute"))
        (pytest.fail if expected else pytest.skip)(f"no {name} device: {reason}")
    return name


@cache
def devices_to_test():
    # A missing Vulkan device shows as a skip or a failure. Most machines have no CUDA, so that is left out.
    return NAMED or [name for name in KINDS if name != "cuda" or not why_missing(name)]


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    chosen_by_test = any("device" in str(mark.args[0]).replace(",", " ").split() for mark in marks)
    if "device" in metafunc.fixturenames and not chosen_by_test:
        metafunc.parametrize("device", devices_to_test(), indirect=True)


@pytest.fixture
def device(request):
    """The name of each device in turn."""
    return require(request.param)


@pytest.fixture
def vulkan():
    """For tests of the Vulkan device alone."""
    return require("vulkan")


@pytest.fixture
def vulkan_images(vulkan):
    """The Vulkan device, if its driver can hold images."""
    from raster.devices.registry import open_device

    if "images" not in open_device(vulkan).target.features:
        (pytest.fail if IN_CI else pytest.skip)("the Vulkan driver lacks descriptor indexing")
    return vulkan


@pytest.fixture
def kompute():
    """For tests of the Kompute device, which has too few dtypes to take its turn as `device`."""
    return require("kompute")


@pytest.fixture
def cuda():
    """For tests of the CUDA device alone."""
    return require("cuda")


@pytest.fixture(scope="session")
def nvrtc():
    """`compile_cubin(source, arch)`, which needs NVRTC but no GPU."""
    from raster.devices.cuda.nvrtc import compile_cubin

    try:
        compile_cubin('extern "C" __global__ void raster_kernel() {}', "sm_80")
    except UnsupportedError as error:
        (pytest.fail if IN_CI else pytest.skip)(f"no NVRTC: {error}")
    return compile_cubin


@pytest.fixture(autouse=True)
def no_vulkan_validation_messages():
    yield
    if validation_messages:
        report = "\n".join(validation_messages)
        validation_messages.clear()
        pytest.fail(f"the Vulkan validation layer reported:\n{report}")
