"""The bytes that are alive as a pass goes on, as polynomials in the batch's shape."""

import weakref
from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor

from ..loss import LossMoment
from ..profile import Bytes, Moment, Phase, Powers, Shape


class Timeline:
    """The traced shape is three primes that divide none of the model's sizes, so a size's factors tell how it grows."""

    def __init__(self, shape: Shape, ignored: Iterable[Tensor]) -> None:
        self.phase: Phase = "forward"
        self.gradients = 0.0
        self.live: Bytes = defaultdict(float)
        self._primes = (shape.rows, shape.length, shape.target_length)
        self._known = {id(tensor.untyped_storage()) for tensor in ignored}
        self._moments: list[Moment] = []
        self._rising = False
        self._losses: list[Moment] = []

    def note(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._known and storage.nbytes():
            self._known.add(id(storage))
            powers, factor = self._factorize(storage.nbytes())
            self.add({powers: factor})
            weakref.finalize(storage, self._forget, id(storage), powers, factor)

    def add(self, size: Bytes, times: float = 1) -> None:
        if times < 0:
            self.mark()
        for powers, factor in size.items():
            self.live[powers] += factor * times
        self._rising = times > 0

    def enter(self, phase: Phase) -> None:
        self._rising = True
        self.mark()
        self.phase = phase

    def mark(self) -> None:
        if self._rising:
            live = {powers: factor for powers, factor in self.live.items() if factor}
            self._moments.append(Moment(self.phase, live, self.gradients))
        self._rising = False

    def mark_loss(self, head: Tensor, head_trains: bool, has_gradients: bool) -> None:
        sizes = (len(head), head.numel(), head_trains, has_gradients)
        self._losses.append(LossMoment(self.phase, dict(self.live), self.gradients, *sizes))

    def moments(self) -> list[Moment]:
        """Those that are their phase's highest at some shape."""
        self.mark()
        shapes = [Shape(rows, a, b) for rows in (1, 64) for a in (8, 128, 1024, 32768) for b in (8, 1024)]
        groups = defaultdict(list)
        for moment in self._moments:
            groups[moment.stage].append(moment)
        kept = [
            max(group, key=lambda m: (shape.size(m.live), m.gradients)) for group in groups.values() for shape in shapes
        ]
        kept += [*(group[-1] for group in groups.values()), *self._losses]
        return list({id(moment): moment for moment in kept}.values())

    def _forget(self, key: int, powers: Powers, factor: int) -> None:
        self._known.discard(key)
        self.add({powers: factor}, -1)

    def _factorize(self, size: int) -> tuple[Powers, int]:
        powers = [0, 0, 0]
        for index, prime in enumerate(self._primes):
            while size % prime == 0 and powers[index] < 2:
                size //= prime
                powers[index] += 1
        return (powers[0], powers[1], powers[2]), size
