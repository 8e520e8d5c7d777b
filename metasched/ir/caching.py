"""The base of every class with cached properties that is sent to workers."""

from functools import cached_property


class Caching:
    def __getstate__(self) -> dict[str, object]:
        """Leaves out what is cached, to which another thread may be adding while this is pickled."""
        state = vars(self).copy()
        return {key: state[key] for key in state if not isinstance(getattr(type(self), key, None), cached_property)}
