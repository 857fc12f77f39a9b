"""Optional: torch.compile, with a way on where it fails."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException

from ..output.log import Log

compile_failures: list[str] = []


def compiled(function: Callable[..., Any], **choices: Any) -> Callable[..., Any]:
    """The function compiled; or as it is, once compiling anything has failed."""
    fast = torch.compile(function, **choices)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not compile_failures:
            try:
                return fast(*args, **kwargs)
            except TorchDynamoException as error:
                compile_failures.append(str(error).strip().splitlines()[0])
        return function(*args, **kwargs)

    return call


def announce_compiling(log: Log) -> None:
    log("phase", message="Compiling")


def report_compiling(log: Log) -> None:
    if compile_failures and compile_failures[0]:
        log("note", message=f"Compiling failed, so training goes on without it, more slowly. {compile_failures[0]}")
        compile_failures[0] = ""
