"""Figures as people read them."""


def duration(microseconds: float) -> str:
    return f"{microseconds:.4g} µs" if microseconds < 1000 else f"{microseconds / 1000:,.2f} ms"


def amount(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
