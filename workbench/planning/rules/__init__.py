"""What a spec's keys settle to, and which of them the model, the data or the hardware rule out."""
