"""How the GPU benchmarks report."""

from dataclasses import dataclass


@dataclass
class Figure:
    work: str
    value: float
    unit: str
    beside: str = ""  # the peer or the limit, from the same run

    def __str__(self) -> str:
        return f"{self.work:42}{self.value:9.2f} {self.unit:13}{self.beside}"
