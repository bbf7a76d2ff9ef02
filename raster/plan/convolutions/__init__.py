"""Convolutions whose windows overlap, so that a patch of the image in shared memory serves every tap."""
