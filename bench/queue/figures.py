"""A measured value, and the target that it should meet."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    detail: str
    """Describes the measurements that the value was derived from."""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def target(self) -> str:
        bound = f"<= {self.at_most:g}" if self.at_least is None else f">= {self.at_least:g}"
        return f"{bound} {self.unit}"

    @property
    def met(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        return not too_high and (self.at_least is None or self.value >= self.at_least)
