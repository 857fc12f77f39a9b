"""One module for each task, named as the task is. The assembler takes the job's own in place of the one named here.

Each offers these names:

- `AutoModel` is the transformers class that builds the model.
- `configure_head` prepares the model's config. Only a task that adds a new head has it.
- `encode` turns rows into `input_ids`, `labels` and `targets`, the number of labels that count in each example,
  or the sum of their weights.
- `row_losses` gives each row's loss, summed over its targets.
- `evaluate` gives the metrics of some rows, and a table of predictions for them.
- `predict` gives the table of predictions for rows that have no target.
"""

from .classification import AutoModel, configure_head, encode, evaluate, predict, row_losses

__all__ = ["AutoModel", "configure_head", "encode", "evaluate", "predict", "row_losses"]
