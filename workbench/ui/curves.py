"""Curves that are downsampled, so that they stay small however long a run is."""

from ..runs.analysis.summary import memory_by_rank
from ..runs.store.events import Event, number, scores, step_of

Point = tuple[int, float]
Trace = dict[str, list[float]]


class Curve:
    """Keeps the lowest and the highest point of each bucket of steps, so that downsampling never hides a spike."""

    def __init__(self, max_points: int) -> None:
        self._max_buckets = max_points // 2 - 1
        self._buckets: dict[int, tuple[Point, Point]] = {}
        self._width = 1
        self._ends: list[Point] = []  # The first point and the last, which are always drawn.

    def add(self, step: int, value: float | None) -> None:
        if value is None:
            return
        point = (step, float(f"{value:.5g}"))
        self._ends[1:] = [point]
        self._place(point)
        while len(self._buckets) > self._max_buckets:
            self._width *= 2
            self._refill(self._points())

    def drop_after(self, step: int) -> None:
        kept = [point for point in self._points() if point[0] <= step]
        self._ends, self._width = kept[:1] + kept[-1:], self._width if kept else 1
        self._refill(kept)

    def trace(self) -> Trace:
        points = self._points()
        return {"x": [step for step, _ in points], "y": [value for _, value in points]}

    def _points(self) -> list[Point]:
        return sorted({point for bucket in self._buckets.values() for point in bucket}.union(self._ends))

    def _place(self, point: Point) -> None:
        bucket = point[0] // self._width
        low, high = self._buckets.get(bucket) or (point, point)
        self._buckets[bucket] = (point if point[1] < low[1] else low, point if point[1] > high[1] else high)

    def _refill(self, points: list[Point]) -> None:
        self._buckets = {}
        for point in points:
            self._place(point)


class Curves:
    """The built-in curves of one run, and the curve of each validation metric."""

    def __init__(self, max_points: int = 2000) -> None:
        self._max_points = max_points
        self.loss, self.tflops = Curve(max_points), Curve(max_points)
        self.memory: list[Curve] = []
        self.validation: dict[str, Curve] = {}

    def add(self, event: Event) -> None:
        if event["event"] == "step":
            self.loss.add(event["step"], number(event.get("loss")))
            self.tflops.add(event["step"], number(event.get("tflops")))
            for rank, size in enumerate(memory_by_rank(event)):
                if rank == len(self.memory):
                    # There is one curve per rank, and they are mostly flat, so fewer points will do.
                    self.memory.append(Curve(self._max_points // 4))
                self.memory[rank].add(event["step"], size)
        elif event["event"] == "eval" and event.get("split") == "validation":
            for name, value in scores(event).items():
                if name not in self.validation:
                    self.validation[name] = Curve(self._max_points // 4)
                self.validation[name].add(event["step"], value)
        elif event["event"] == "start":
            for curve in (self.loss, self.tflops, *self.memory, *self.validation.values()):
                curve.drop_after(step_of(event) or 0)

    def traces(self) -> dict[str, object]:
        validation = self.validation.get("loss")
        return {
            "loss": self.loss.trace(),
            "validation": validation.trace() if validation else {"x": [], "y": []},
            "tflops": self.tflops.trace(),
            "memory": [curve.trace() for curve in self.memory],
        }
