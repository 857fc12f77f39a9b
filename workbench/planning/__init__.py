"""Spec + facts -> settled choices, memory, problems and the script. Importing this loads no torch."""

from .conflicts import conflicts
from .outcome import Plan
from .planner import export, plan
from .result import Problem

__all__ = ["Plan", "Problem", "conflicts", "export", "plan"]
