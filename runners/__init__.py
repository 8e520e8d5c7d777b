"""Builds and measures candidates, each in a worker process that can be killed."""

from metasched.runners.local import LocalBuilder, LocalRunner

__all__ = ["LocalBuilder", "LocalRunner"]
