"""A physical device: what it can do, and how it is opened."""

import os
from functools import cached_property

from raster.devices.vulkan.api import (
    NULL,
    VERSION,
    Handle,
    Names,
    Struct,
    chain,
    create,
    ffi,
    lib,
    listing,
    new,
    text,
)
from raster.devices.vulkan.fragments import Bfloat16Features, fragments
from raster.plan.facts import Fragment, Target

# In order of preference.
KINDS = {
    lib.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete GPU",
    lib.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated GPU",
    lib.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual GPU",
    lib.VK_PHYSICAL_DEVICE_TYPE_OTHER: "other",
    lib.VK_PHYSICAL_DEVICE_TYPE_CPU: "CPU",
}

REQUIRED = (
    "bufferDeviceAddress",
    "shaderInt64",
    "storageBuffer8BitAccess",
    "storageBuffer16BitAccess",
    "timelineSemaphore",
    "synchronization2",
    "maintenance4",
)

# Target.features, each with the Vulkan features that are enabled for it where all are present.
OPTIONAL = {
    "float64": ("shaderFloat64",),
    "atomic64": ("shaderBufferInt64Atomics",),
    "atomic_add_f32": ("shaderBufferFloat32AtomicAdd",),
    "atomic_add_f64": ("shaderFloat64", "shaderBufferFloat64AtomicAdd"),
    "float16": ("shaderFloat16",),
    "int8": ("shaderInt8",),
    "int16": ("shaderInt16",),
    "scalar_layout": ("scalarBlockLayout",),
    "explicit_layout": (
        "workgroupMemoryExplicitLayout",
        "workgroupMemoryExplicitLayout8BitAccess",
        "workgroupMemoryExplicitLayout16BitAccess",
    ),
    "subgroup_control": ("subgroupSizeControl",),
    "cooperative_matrix": (
        "cooperativeMatrix",
        "shaderFloat16",
        "vulkanMemoryModel",
        "vulkanMemoryModelDeviceScope",
    ),
    "images": (
        "shaderStorageImageArrayDynamicIndexing",
        "runtimeDescriptorArray",
        "descriptorBindingPartiallyBound",
        "descriptorBindingStorageImageUpdateAfterBind",
        "descriptorBindingUpdateUnusedWhilePending",
    ),
    "bfloat16_matrix": ("shaderBFloat16Type", "shaderBFloat16CooperativeMatrix"),
}

# Target.features that are properties, and need no enabling.
FLOAT_CONTROLS = {
    "rte16": "shaderRoundingModeRTEFloat16",
    "denorm16": "shaderDenormPreserveFloat16",
    "preserve16": "shaderSignedZeroInfNanPreserveFloat16",
    "preserve32": "shaderSignedZeroInfNanPreserveFloat32",
    "preserve64": "shaderSignedZeroInfNanPreserveFloat64",
}
# Kernels set these modes for 16 bits alone, which a device must allow.
INDEPENDENCE = {"rte16": "roundingModeIndependence", "denorm16": "denormBehaviorIndependence"}

# Extensions that are enabled where present, and the structs that hold their features.
EXTENSIONS = {
    "VK_EXT_shader_atomic_float": "PhysicalDeviceShaderAtomicFloatFeaturesEXT",
    "VK_KHR_workgroup_memory_explicit_layout": "PhysicalDeviceWorkgroupMemoryExplicitLayoutFeaturesKHR",
    "VK_KHR_cooperative_matrix": "PhysicalDeviceCooperativeMatrixFeaturesKHR",
}
BFLOAT16 = "VK_KHR_shader_bfloat16"  # likewise, but its struct is our own
PORTABILITY_SUBSET = "VK_KHR_portability_subset"  # must be enabled wherever it is offered
EXTERNAL_MEMORY = "VK_KHR_external_memory_fd"
NVIDIA = 0x10DE

# Extensions that tell the number of multiprocessors: the struct and its field.
PROCESSOR_COUNTS = {
    "VK_NV_shader_sm_builtins": ("PhysicalDeviceShaderSMBuiltinsPropertiesNV", "shaderSMCount"),
    "VK_AMD_shader_core_properties2": ("PhysicalDeviceShaderCoreProperties2AMD", "activeComputeUnitCount"),
    "VK_ARM_shader_core_builtins": ("PhysicalDeviceShaderCoreBuiltinsPropertiesARM", "shaderCoreCount"),
}
ASSUMED_PROCESSORS = 32  # of a GPU that does not tell


class Adapter:
    """Unless `lacks` is empty, only the attributes that `__init__` sets may be used."""

    def __init__(self, instance: Handle, handle: Handle) -> None:
        self._instance, self.handle = instance, handle
        self._core = ffi.new("VkPhysicalDeviceProperties*")
        lib.vkGetPhysicalDeviceProperties(handle, self._core)
        self.model = text(self._core.deviceName)
        self.kind = KINDS.get(self._core.deviceType, "other")
        self.rank = list(KINDS.values()).index(self.kind)
        self.limits = self._core.limits
        self.max_threads: int = min(
            self.limits.maxComputeWorkGroupInvocations, self.limits.maxComputeWorkGroupSize[0]
        )
        self.lacks = self._survey() if self._core.apiVersion >= VERSION else ["Vulkan 1.3"]
        self.memory = ffi.new("VkPhysicalDeviceMemoryProperties*")
        lib.vkGetPhysicalDeviceMemoryProperties(handle, self.memory)

    def _survey(self) -> list[str]:
        """Learn its extensions, features and queues. Returns what it lacks."""
        handle = self.handle
        offered = listing("vkEnumerateDeviceExtensionProperties", "ExtensionProperties", handle, NULL)
        self._extensions = {text(extension.extensionName) for extension in offered}
        self._supported = self._supported_features()
        self._families = listing("vkGetPhysicalDeviceQueueFamilyProperties", "QueueFamilyProperties", handle)
        lacks = [feature for feature in REQUIRED if feature not in self._supported]
        if not any(family.queueFlags & lib.VK_QUEUE_COMPUTE_BIT for family in self._families):
            lacks.append("a compute queue")
        return lacks

    @property
    def queue_family(self) -> int:
        return next(
            i for i, family in enumerate(self._families) if family.queueFlags & lib.VK_QUEUE_COMPUTE_BIT
        )

    @property
    def timestamp_bits(self) -> int:
        """0 where the queue has no timer."""
        return self._families[self.queue_family].timestampValidBits

    @property
    def max_allocation(self) -> int:
        return min(
            self._properties("PhysicalDeviceVulkan11Properties").maxMemoryAllocationSize,
            self._properties("PhysicalDeviceVulkan13Properties").maxBufferSize,
        )

    @property
    def max_images(self) -> int:
        """That a kernel can choose among."""
        limits = self._properties("PhysicalDeviceVulkan12Properties")
        most = min(
            limits.maxPerStageDescriptorUpdateAfterBindStorageImages,
            limits.maxDescriptorSetUpdateAfterBindStorageImages,
            limits.maxPerStageUpdateAfterBindResources,
        )
        return most if "images" in self._optional() else 0

    @cached_property
    def shareable_card(self) -> bytes | None:
        """Its UUID, if CUDA could import its memory."""
        if self._core.vendorID != NVIDIA or EXTERNAL_MEMORY not in self._extensions:
            return None
        properties = self._properties("PhysicalDeviceVulkan11Properties")
        return bytes(properties.deviceUUID)

    def target(self) -> Target:
        return Target(
            "vulkan",
            processors=self._processors(),
            max_threads=self.max_threads,
            shared_bytes=self.limits.maxComputeSharedMemorySize,
            features=frozenset(self._optional() + self._float_controls()),
            subgroup=self._subgroup(),
            fragments=self._fragments(),
        )

    @cached_property
    def required_subgroup(self) -> int | None:
        """What a pipeline asks for to be sure of the smallest size: 0 if it need not, None if it cannot."""
        sizes = self._properties("PhysicalDeviceVulkan13Properties")
        if sizes.minSubgroupSize == sizes.maxSubgroupSize:
            return 0
        may_ask = sizes.requiredSubgroupSizeStages & lib.VK_SHADER_STAGE_COMPUTE_BIT
        return sizes.minSubgroupSize if may_ask and "subgroup_control" in self._optional() else None

    def _subgroup(self) -> int:
        """The smallest size, since a driver may choose another for each kernel."""
        operations = self._properties("PhysicalDeviceVulkan11Properties").subgroupSupportedOperations
        if not operations & lib.VK_SUBGROUP_FEATURE_SHUFFLE_BIT:
            return 1
        return self._properties("PhysicalDeviceVulkan13Properties").minSubgroupSize

    def driver(self) -> str:
        properties = self._properties("PhysicalDeviceVulkan12Properties")
        version = self._core.apiVersion
        api = f"Vulkan {version >> 22}.{version >> 12 & 0x3FF}.{version & 0xFFF}"
        return f"{text(properties.driverName)} {text(properties.driverInfo)}, {api}"

    @cached_property
    def identity(self) -> tuple[int, int, int, bytes]:
        """The hardware and the build of its driver."""
        core = self._core
        return core.vendorID, core.deviceID, core.driverVersion, bytes(ffi.buffer(core.pipelineCacheUUID))

    def create_device(self) -> Handle:
        """A logical device with one queue. Robust buffer access stays off: it slows every load."""
        enabled = {*REQUIRED, *(feature for name in self._optional() for feature in OPTIONAL[name])}
        features, bfloat16 = self._feature_structs()
        for struct in (features[0].features, *features[1:], bfloat16):
            for field in enabled.intersection(dir(struct)):
                setattr(struct, field, 1)
        wanted = (*EXTENSIONS, BFLOAT16, PORTABILITY_SUBSET, EXTERNAL_MEMORY)
        extensions = Names([name for name in wanted if name in self._extensions])
        priority = ffi.new("float[]", [1.0])
        queue = new(
            "DeviceQueueCreateInfo",
            queueFamilyIndex=self.queue_family,
            queueCount=1,
            pQueuePriorities=priority,
        )
        info = new(
            "DeviceCreateInfo",
            pNext=features[0],
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=extensions.count,
            ppEnabledExtensionNames=extensions.array,
        )
        return create("vkCreateDevice", "Device", self.handle, info, NULL)

    def _feature_structs(self) -> tuple[list[Struct], Bfloat16Features]:
        """Zeroed, and chained from the first."""
        names = ["PhysicalDeviceFeatures2", *(f"PhysicalDeviceVulkan1{minor}Features" for minor in (1, 2, 3))]
        names += [struct for extension, struct in EXTENSIONS.items() if extension in self._extensions]
        structs, bfloat16 = [new(name) for name in names], Bfloat16Features()
        chain(*structs)
        if BFLOAT16 in self._extensions:
            bfloat16.follow(structs[-1])
        return structs, bfloat16

    def _supported_features(self) -> set[str]:
        features, bfloat16 = self._feature_structs()
        lib.vkGetPhysicalDeviceFeatures2(self.handle, features[0])
        structs = (features[0].features, *features[1:], bfloat16)
        return {field for struct in structs for field in dir(struct) if getattr(struct, field) == 1}

    def _optional(self) -> list[str]:
        return [name for name, features in OPTIONAL.items() if self._supported.issuperset(features)]

    def _fragments(self) -> tuple[Fragment, ...]:
        features = self._optional()
        if "cooperative_matrix" not in features or self.required_subgroup is None or self._subgroup() == 1:
            return ()
        offered = fragments(self._instance, self.handle, emulated=self.kind == "CPU")
        return tuple(x for x in offered if x.dtype == "float16" or "bfloat16_matrix" in features)

    def _float_controls(self) -> list[str]:
        controls = self._properties("PhysicalDeviceVulkan12Properties")
        tied = {
            name
            for name, field in INDEPENDENCE.items()
            if getattr(controls, field) != lib.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL
        }
        return [
            name for name, field in FLOAT_CONTROLS.items() if getattr(controls, field) and name not in tied
        ]

    def _properties(self, name: str) -> Struct:
        head, properties = new("PhysicalDeviceProperties2"), new(name)
        lib.vkGetPhysicalDeviceProperties2(self.handle, chain(head, properties))
        return properties

    def _processors(self) -> int:
        for extension, (struct, field) in PROCESSOR_COUNTS.items():
            if extension in self._extensions:
                return getattr(self._properties(struct), field)
        return (os.cpu_count() or 1) if self.kind == "CPU" else ASSUMED_PROCESSORS
