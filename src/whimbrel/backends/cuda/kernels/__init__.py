"""The kernels. Each takes `SM`, the card's compute capability, from `Gpu.launch`.

Compile-time settings travel in frozen dataclasses, since Triton takes tuples apart.
"""
