"""Curves that stay small however long a run is."""

from ..runs.events import Event, number, scores, step_of
from ..runs.summary import memory_by_rank

Point = tuple[int, float]
Trace = dict[str, list[float]]


class Curve:
    """Keeps the lowest and the highest point of each stretch of steps, so that thinning never hides a spike."""

    def __init__(self, max_points: int) -> None:
        self._max_stretches = max_points // 2 - 1
        self._stretches: dict[int, tuple[Point, Point]] = {}
        self._width = 1
        self._ends: list[Point] = []  # The first point and the last, which are always drawn.

    def add(self, step: int, value: float | None) -> None:
        if value is None:
            return
        point = (step, float(f"{value:.5g}"))
        self._ends[1:] = [point]
        self._place(point)
        while len(self._stretches) > self._max_stretches:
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
        return sorted({point for stretch in self._stretches.values() for point in stretch}.union(self._ends))

    def _place(self, point: Point) -> None:
        stretch = point[0] // self._width
        low, high = self._stretches.get(stretch) or (point, point)
        self._stretches[stretch] = (point if point[1] < low[1] else low, point if point[1] > high[1] else high)

    def _refill(self, points: list[Point]) -> None:
        self._stretches = {}
        for point in points:
            self._place(point)


class Curves:
    """All that is plotted of one run."""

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
                    self.memory.append(Curve(self._max_points // 4))  # There is one a rank, and they are mostly flat.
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
