"""Loops: which iterations can run at once.

`batching` decides that. `liveness` tells it which scratch each iteration has to itself, and `hoisting` takes
what it can out of a loop that must run in order.
"""
