"""Kernels for predicting on an x86 CPU, over NumPy arrays. Numba compiles each once, to disk.

Tensors are float32. bf16 and int8 exist only inside a linear layer and in the cache, where NumPy
holds their bits as uint16 and uint8.
"""
