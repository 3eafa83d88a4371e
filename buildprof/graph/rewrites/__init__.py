"""Exact rewrites of patterns that TensorRT builds slowly, one to a file. `catalogue` lists them."""
