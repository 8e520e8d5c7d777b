"""Races kernels against the vendor's libraries. Only `racing`, `peers` and `gpu` import PyTorch."""
