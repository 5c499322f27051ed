"""The uncached pass on a GPU, for both frameworks: packing, fused attention and replay."""
