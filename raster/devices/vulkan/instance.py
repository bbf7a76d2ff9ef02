"""The process's one Vulkan instance, and the physical devices behind it."""

import os
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

from raster.devices.vulkan.adapter import Adapter
from raster.devices.vulkan.api import (
    NULL,
    VERSION,
    Handle,
    Names,
    chain,
    check,
    create,
    ffi,
    lib,
    listing,
    new,
    text,
)
from raster.devices.vulkan.validation import validation_messages, validation_requested
from raster.errors import DeviceError, UnsupportedError

VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
PORTABILITY = "VK_KHR_portability_enumeration"  # without it the loader hides MoltenVK
INSTALL_A_DRIVER = "install your GPU's Vulkan driver, or Mesa's lavapipe to run on the CPU"
FORKED = "Vulkan cannot be used after fork: start worker processes with the 'spawn' method"

_owner = os.getpid()
validating = False  # whether the validation layer is running


def refuse_after_fork() -> None:
    """A driver's threads do not survive a fork, so calling it would hang."""
    if os.getpid() != _owner:
        raise DeviceError(FORKED)


@cache
def all_adapters() -> list[Adapter]:
    """In Vulkan's order."""
    instance = _instance()
    try:
        handles = listing("vkEnumeratePhysicalDevices", "PhysicalDevice", instance)
    except DeviceError as error:
        raise UnsupportedError(f"Vulkan finds no device ({error}): {INSTALL_A_DRIVER}") from None
    return [Adapter(instance, handle) for handle in handles]


@cache
def usable_adapters() -> list[Adapter]:
    """Those that have all that raster needs, fastest kind first. Raises if there is none."""
    if not hasattr(lib, "vkCmdPipelineBarrier2"):  # the driver behind it may be newer, and say so
        raise UnsupportedError(
            "the Vulkan loader is older than 1.3: update it (libvulkan1 on Debian and Ubuntu)"
        )
    adapters = sorted(all_adapters(), key=lambda adapter: adapter.rank)
    usable = [adapter for adapter in adapters if not adapter.lacks]
    if not usable:
        reasons = "; ".join(f"{adapter.model} lacks {', '.join(adapter.lacks)}" for adapter in adapters)
        raise UnsupportedError(f"no usable Vulkan device ({reasons or 'none is listed'}): {INSTALL_A_DRIVER}")
    return usable


@cache
def _instance() -> Handle:
    global _owner, validating
    _owner = os.getpid()
    if validation_requested():
        with suppress(DeviceError):  # try again without the layer
            instance = _create_instance(validate=True)
            _listen(instance)
            validating = True
            return instance
    try:
        instance = _create_instance(validate=False)
    except DeviceError as error:
        raise UnsupportedError(f"Vulkan finds no driver ({error}): {INSTALL_A_DRIVER}") from None
    if validation_requested():
        message = f"RASTER_VULKAN_VALIDATION is set, but {VALIDATION_LAYER} did not start"
        warnings.warn(f"{message}; VK_LOADER_DEBUG=error shows why", RuntimeWarning, stacklevel=1)
    return instance


def _create_instance(validate: bool) -> Handle:
    offered = listing("vkEnumerateInstanceExtensionProperties", "ExtensionProperties", NULL)
    portable = any(text(extension.extensionName) == PORTABILITY for extension in offered)
    wanted = [PORTABILITY] if portable else []
    if validate:
        wanted += ["VK_EXT_debug_utils", "VK_EXT_validation_features"]
    extensions, layers = Names(wanted), Names([VALIDATION_LAYER] if validate else [])
    application = new("ApplicationInfo", apiVersion=VERSION)
    info = new(
        "InstanceCreateInfo",
        flags=lib.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
        pApplicationInfo=application,
        enabledLayerCount=layers.count,
        ppEnabledLayerNames=layers.array,
        enabledExtensionCount=extensions.count,
        ppEnabledExtensionNames=extensions.array,
    )
    checks = ffi.new(
        "VkValidationFeatureEnableEXT[]", [lib.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
    )
    features = new(
        "ValidationFeaturesEXT", enabledValidationFeatureCount=1, pEnabledValidationFeatures=checks
    )
    if validate:
        chain(info, features)
    return create("vkCreateInstance", "Instance", info, NULL)


def _listen(instance: Handle) -> None:
    """Send the validation layer's warnings and errors to `validation_messages`."""
    info = new(
        "DebugUtilsMessengerCreateInfoEXT",
        messageSeverity=lib.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | lib.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=lib.VK_DEBUG_UTILS_MESSAGE_TYPE_GENERAL_BIT_EXT
        | lib.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
        | lib.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        pfnUserCallback=_callback(),
    )
    name = "vkCreateDebugUtilsMessengerEXT"
    function = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance, name.encode()))
    check(function(instance, info, NULL, ffi.new("VkDebugUtilsMessengerEXT*")), name)


@cache  # which keeps it alive
def _callback() -> Any:
    def record(severity: int, kinds: int, data: Any, user: Any) -> int:
        validation_messages.append(text(data.pMessage))
        return 0

    return ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", record)
