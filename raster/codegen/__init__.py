"""From a launch to source text and its arguments: CUDA, GLSL or Numba."""
