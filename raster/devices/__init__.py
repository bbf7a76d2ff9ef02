"""Devices compile, allocate and submit. They decide nothing."""
