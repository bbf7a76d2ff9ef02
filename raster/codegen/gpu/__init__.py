"""One C-like printer for CUDA and GLSL. It writes the functions that the kernel files call."""
