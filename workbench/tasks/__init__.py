"""What the workbench knows of each task. Each name in `Spec` has a module here, which holds its `TASK`."""

from importlib import import_module
from typing import get_args

from ..spec import Auto, TaskName
from .task import Kind, Task

TASKS: dict[TaskName, Task] = {name: import_module(f".{name}", __name__).TASK for name in get_args(TaskName)}
NATURAL_TASKS = {task.default_for: name for name, task in TASKS.items() if task.default_for}


def natural_task(name: TaskName | Auto, kind: Kind) -> Task:
    """The named task or, for `auto`, the one that this kind of model is made for."""
    return TASKS[NATURAL_TASKS[kind] if name == "auto" else name]
