"""Which rows share a packed sequence. The planner packs a sample with this too, so it imports no library."""

from bisect import bisect_left, insort
from heapq import heapreplace


def best_fit(lengths: list[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing: from the longest down, each row joins the fullest sequence that has room for it."""
    sequences: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        place = bisect_left(rooms, (lengths[row], 0))
        room, number = rooms.pop(place) if place < len(rooms) else (capacity, len(sequences))
        if number == len(sequences):
            sequences.append([])
        sequences[number].append(row)
        insort(rooms, (room - lengths[row], number))
    return sequences


def deal_rows(lengths: list[int], count: int, ranks: int, budget: float) -> list[list[int]]:
    """The rows of `count` micro-batches with about equally many tokens. Each rank gets more while any is too full."""
    batches: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        tokens, number = loads[0]
        batches[number].append(row)
        heapreplace(loads, (tokens + lengths[row], number))
    return batches if max(loads)[0] <= max(budget, *lengths) else deal_rows(lengths, count + ranks, ranks, budget)
