"""Recognising matrix products, and the schedules of the GPU kernels that take them."""
