"""The parts of train.py. `workbench.script` joins the chosen ones into one file; docs/architecture.md has the rules.

A folder holds alternatives that offer the same names, and its `__init__.py` names one of them so that the whole
can be type-checked. Nothing here may import the rest of the package.
"""
