"""The loggers that have a short name. The planner checks a spec's `logger` against them, so no library is imported."""

LOGGERS = {"tensorboard": "lightning.fabric.loggers:TensorBoardLogger", "csv": "lightning.fabric.loggers:CSVLogger"}
