"""Matrix products. `recognise` finds one in a node, and `choices` ranks the kernels that can take it.

direct, tiles                          kernels that multiply in ordinary registers; they share `blocks`
tensor_cores, wgmma, cublas            kernels on tensor cores and the library, with `matrices`, `results`
packing, splitting, order, precision   rewrites that come before the kernel is chosen
"""
