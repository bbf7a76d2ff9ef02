"""Joining nodes, so that the scratch between them is never stored.

`fuse` moves a map into its readers, `epilogues` a fold into the map after it, and `rows` several folds
into the map that spreads them back over their rows.
"""
