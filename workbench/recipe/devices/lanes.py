"""The planner packs a sample with this too, so it imports no library."""

from bisect import bisect_left, insort


def fill_lanes(lengths: list[int], width: int) -> list[list[int]]:
    """The rows in few lanes of `width` tokens. From the longest down, each joins the fullest lane that has room."""
    lanes: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        place = bisect_left(rooms, (lengths[row], 0))
        room, lane = rooms.pop(place) if place < len(rooms) else (width, len(lanes))
        if lane == len(lanes):
            lanes.append([])
        lanes[lane].append(row)
        insort(rooms, (room - lengths[row], lane))
    return lanes
