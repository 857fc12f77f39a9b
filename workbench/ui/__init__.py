"""The notebook's widgets.

Python holds the state and writes the texts. The modules in static/ only draw that state and send the user's actions.
"""
