"""Calls compiled kernels: on raw memory, and on users' arrays."""
