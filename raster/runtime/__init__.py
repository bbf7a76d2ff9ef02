"""Binding arrays to plans, and running them."""
