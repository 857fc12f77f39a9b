"""The Set up tab: the form's state, its plan, its suggestions and its settings file."""
