"""The first part of train.py: what people read and edit. Of the runtime it knows only the class `Runtime`."""
