"""The notebook's widgets. Python holds the state and words it; the modules in static/ only draw it and send actions."""

from .widget import Workbench

__all__ = ["Workbench"]
