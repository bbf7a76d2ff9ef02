"""Strided copies and indexed loops on CUDA, Vulkan and the CPU."""
