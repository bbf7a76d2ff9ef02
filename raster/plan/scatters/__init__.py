"""Stores whose destinations may repeat.

`destinations` picks a rewrite that gives them their meaning, with scratch from `shadows` and, for
deterministic float sums, `exact_sums`. `slabs` orders a large scatter for the cache.
"""
