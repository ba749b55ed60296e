"""Kernels that are written whole, with their schedule. Nothing is fused with them."""
