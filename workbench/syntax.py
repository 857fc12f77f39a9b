"""Parsing Python from several threads."""

import ast
import gc
import threading

_lock = threading.Lock()


def parse(source: str) -> ast.Module:
    """Before Python 3.11.8 and 3.12.2, a parse fails if a collection lets another thread's parse run within it."""
    with _lock:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return ast.parse(source)
        finally:
            if was_collecting:
                gc.enable()
