"""Curves that stay small however long a run is."""

from ..runs.events import Event, number
from ..runs.summary import memory_by_rank

Point = tuple[int, float]


class Curve:
    """Keeps the lowest and the highest point of each stretch of steps, so that thinning never hides a spike."""

    def __init__(self, max_points: int = 2000) -> None:
        self._max_stretches = max_points // 2
        self._stretches: list[tuple[Point, Point]] = []
        self._width = 1
        self._count = 0
        self._last: Point | None = None

    def add(self, step: int, value: float | None) -> None:
        if value is None:
            return
        point = self._last = (step, value)
        if self._count % self._width:
            low, high = self._stretches[-1]
            self._stretches[-1] = (point if value < low[1] else low, point if value > high[1] else high)
        else:
            if len(self._stretches) == 2 * (self._max_stretches // 2):
                pairs = zip(self._stretches[::2], self._stretches[1::2], strict=True)
                self._stretches = [(min(a[0], b[0], key=_height), max(a[1], b[1], key=_height)) for a, b in pairs]
                self._width *= 2
            self._stretches.append((point, point))
        self._count += 1

    def trace(self) -> dict[str, list[float]]:
        kept = {point for stretch in self._stretches for point in stretch}
        points = sorted(kept | {self._last} if self._last else kept)
        return {"x": [step for step, _ in points], "y": [float(f"{value:.5g}") for _, value in points]}


def _height(point: Point) -> float:
    return point[1]


class Curves:
    """All that the monitor plots."""

    def __init__(self) -> None:
        self._loss, self._validation, self._tflops = Curve(), Curve(), Curve()
        self._memory: list[Curve] = []

    def add(self, event: Event) -> None:
        if event["event"] == "eval" and event.get("split") == "validation":
            self._validation.add(event["step"], number(event.get("loss")))
        elif event["event"] == "step":
            self._loss.add(event["step"], number(event.get("loss")))
            self._tflops.add(event["step"], number(event.get("tflops")))
            for rank, size in enumerate(memory_by_rank(event)):
                if rank == len(self._memory):
                    self._memory.append(Curve(max_points=500))  # There is one a rank, and they are mostly flat.
                self._memory[rank].add(event["step"], size)

    def traces(self) -> dict[str, object]:
        return {
            "loss": self._loss.trace(),
            "validation": self._validation.trace(),
            "tflops": self._tflops.trace(),
            "memory": [curve.trace() for curve in self._memory],
        }
