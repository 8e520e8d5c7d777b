"""Plots as inline SVG. Their colours are the style sheet's, so that they suit light and dark."""

import math
from collections.abc import Iterable, Sequence

from metasched.reporting.markup import tag

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 480, 300, 60, 16, 10, 44
_MOST_TICKS = 7


class Scale:
    """It covers the values with some room to spare. A linear one starts at 0."""

    least: float
    most: float

    def __init__(self, label: str, values: Iterable[float], is_logarithmic: bool = True) -> None:
        self.label, self._is_logarithmic, listed = label, is_logarithmic, list(values)
        self.least, self.most = (min(listed) / 1.2, max(listed) * 1.2) if is_logarithmic else (0.0, max(*listed, 0.1))

    def share(self, value: float) -> float:
        value = min(max(value, self.least), self.most)
        return math.log(value / self.least, self.most / self.least) if self._is_logarithmic else value / self.most

    @property
    def ticks(self) -> list[float]:
        decade = math.floor(math.log10(self.most))
        if not self._is_logarithmic or self.most < 6 * self.least:
            steps = (factor * 10.0**power for power in range(decade - 2, decade + 2) for factor in (1, 2, 5))
            step = next(step for step in steps if (self.most - self.least) / step < _MOST_TICKS)
            return [count * step for count in range(math.ceil(self.least / step), int(self.most / step) + 1)]
        powers = range(math.floor(math.log10(self.least)), decade + 1)
        factors = (1, 2, 5) if self.most < 300 * self.least else (1,)
        found = [x for power in powers for factor in factors if self.least <= (x := factor * 10.0**power) <= self.most]
        return found[:: math.ceil(len(found) / (_MOST_TICKS + 1))]


class Plot:
    def __init__(self, x: Scale, y: Scale) -> None:
        self.x, self.y, left, bottom = x, y, _LEFT, _HEIGHT - _BOTTOM
        self.svg = tag("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"{y.label} against {x.label}")
        for tick in x.ticks:
            self.line([(tick, y.least), (tick, y.most)], "grid")
            self.svg.append(
                tag("text", _number(tick), x=self._at(tick, y.least)[0], y=bottom + 16, text_anchor="middle")
            )
        for tick in y.ticks:
            self.line([(x.least, tick), (x.most, tick)], "grid")
            self.svg.append(tag("text", _number(tick), x=left - 6, y=self._at(x.least, tick)[1] + 4, text_anchor="end"))
        turned = f"translate(12 {(_TOP + bottom) // 2}) rotate(-90)"
        self.svg.append(tag("text", x.label, x=(left + _WIDTH - _RIGHT) // 2, y=_HEIGHT - 6, text_anchor="middle"))
        self.svg.append(tag("text", y.label, transform=turned, text_anchor="middle"))

    def _at(self, x: float, y: float) -> tuple[float, float]:
        width, height = _WIDTH - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM
        return _LEFT + self.x.share(x) * width, _TOP + (1 - self.y.share(y)) * height

    def line(self, points: Sequence[tuple[float, float]], kind: str) -> None:
        places = (self._at(*point) for point in points)
        self.svg.append(tag("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in places), kind=kind))

    def dot(self, x: float, y: float, kind: str, title: str = "") -> None:
        """One with a title is larger, and shows it under the pointer."""
        across, down = self._at(x, y)
        self.svg.append(
            tag("circle", tag("title", title) if title else None, cx=across, cy=down, r=5 if title else 2.5, kind=kind)
        )

    def label(self, x: float, y: float, text: str) -> None:
        across, down = self._at(x, y)
        self.svg.append(tag("text", text, x=across - 4, y=down - 6, text_anchor="end"))


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
