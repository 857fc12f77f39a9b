"""The second part of train.py: what the job relies on. Of the job it knows only the class `Config`."""
