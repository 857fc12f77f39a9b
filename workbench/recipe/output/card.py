"""What model/ says of itself. The assembler writes the job's own values over these."""

JOB = {"task": "", "layout": ""}
MODEL_CARD = ""
