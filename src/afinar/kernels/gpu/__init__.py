"""Back ends in Triton, for CUDA. They read and write any float but float64, and compute in float32.

A kernel's arguments in capitals are constants, and it is compiled anew for other values of them.
"""
