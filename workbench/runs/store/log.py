"""Reading output.log: its tail, and the first real error in it."""

import os
import re
from pathlib import Path

from .folder import open_to_read

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RANK_PREFIX = re.compile(r"(\[rank\d+\]: ?)?(.*)")
_TORCH_LOG_LINE = re.compile(r"\[?[IWE]\d{3,4} \d\d:\d\d:\d\d")
_CHAIN = ("During handling of the above exception", "The above exception was the direct cause")
# The errors that the other ranks raise once one rank has died.
_SECONDARY_ERROR = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exited|DistNetworkError|DistStoreError"
    r"|SignalException|ChildFailedError|KeyboardInterrupt"
)
# Written by torchrun.py.
_RANK_EXIT = re.compile(r"Rank \d+ (was killed by (\w+)|exited with code \d+)\.")
# Written by Slurm, and by plain torchrun on several nodes.
_CLUSTER_EXIT = re.compile(r"Detected \d+ oom.kill event.*|Signal \d+ \(SIG\w+\) received by PID \d+")


def tail(path: Path, size: int = 1 << 14, since: int = 0) -> list[str]:
    """The last lines as a terminal would show them: without colours, and each progress bar in its latest state."""
    try:
        with open_to_read(path) as file:
            offset = file.seek(max(file.seek(0, os.SEEK_END) - size, since))
            text = file.read(size).decode(errors="replace")
    except OSError:
        return []
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in _COLOUR.sub("", text).rstrip().split("\n")]
    return lines[1:] if offset > since and len(lines) > 1 else lines


def is_secondary_error(error: str) -> bool:
    return bool(_SECONDARY_ERROR.search(error))


def first_exception(path: Path, since: int = 0) -> str | None:
    return next((error for error in _exceptions(tail(path, 1 << 18, since)) if not is_secondary_error(error)), None)


def exit_reason(path: Path, since: int = 0) -> str | None:
    """How a rank ended if it raised no exception: it was killed by a signal, or it exited with a message."""
    lines = [line for line in tail(path, since=since) if line.strip() and not _TORCH_LOG_LINE.match(line)]
    for index, line in enumerate(lines):
        if match := _RANK_EXIT.fullmatch(line):
            return f"{line} The last output was: {lines[index - 1]}" if index and not match[2] else line
        if (match := _CLUSTER_EXIT.search(line)) and "SIGTERM" not in line:
            return match[0]
    return None


def _exceptions(lines: list[str]) -> list[str]:
    """The message at the end of each traceback, in order. Ranks interleave, so lines are grouped by rank prefix."""
    found: dict[int, list[str]] = {}
    in_frames: set[str] = set()
    in_message: dict[str, int] = {}
    latest: dict[str, int] = {}
    for index, line in enumerate(lines):
        match = _RANK_PREFIX.match(line)
        assert match
        rank, text = match[1] or "", match[2]
        rank = rank.strip()
        if text.startswith("Traceback (most recent call last)"):
            in_frames.add(rank)
            in_message.pop(rank, None)
        elif text.startswith(_CHAIN):
            found.pop(latest.get(rank, -1), None)  # In a chain of exceptions, only the last one went uncaught.
            in_message.pop(rank, None)
        elif rank in in_frames:
            if re.match(r"[A-Za-z_][\w.<>]*(:|$)", text):
                in_frames.discard(rank)
                found[index] = [text]
                in_message[rank] = latest[rank] = index
        elif rank in in_message:
            message = found[in_message[rank]]
            is_over = not text.strip() or _TORCH_LOG_LINE.match(text) or _RANK_EXIT.fullmatch(text)
            if is_over or text == message[0] or len(message) >= 8:
                del in_message[rank]
            else:
                message.append(text)
    return ["\n".join(message)[:2000] for message in found.values()]
