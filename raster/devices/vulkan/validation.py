"""What the Khronos validation layer has said. Importable where Vulkan is not installed."""

import os

# Warnings and errors, oldest first. Stays empty unless validation was asked for.
validation_messages: list[str] = []


def validation_requested() -> bool:
    return os.environ.get("RASTER_VULKAN_VALIDATION", "") not in ("", "0")
