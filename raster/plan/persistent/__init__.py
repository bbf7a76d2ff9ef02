"""A sequential loop as one GPU launch, in which each workgroup carries a slice through every iteration."""
