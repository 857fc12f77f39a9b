"""CUDA graphs for the forward and backward pass."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import TokenClassifierOutput

from ..common import Model


class GraphedForward:
    """Short rows' kernels end sooner than Python can issue them, so they are captured once and then replayed."""

    held = 0  # Bytes that the graph keeps for activations, and that torch does not count as allocated.

    def __init__(self, model: Model) -> None:
        self.model, self.forward = model, model.forward
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.graph: Any = None

    def logits(self, input_ids: Tensor, attention_mask: Tensor, *weights: Tensor) -> Tensor:
        return self.forward(input_ids=input_ids, attention_mask=attention_mask).logits

    def __call__(self, **inputs: Tensor) -> Any:
        if not self.model.training:
            return self.forward(**inputs)
        arguments = (inputs["input_ids"], inputs["attention_mask"], *self.weights)
        if not self.graph:
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)  # A graph has its own stream.
            torch.cuda.empty_cache()  # Its stream could not reuse what loading the model has left.
            torch.cuda.reset_peak_memory_stats()
            with torch.random.fork_rng([inputs["input_ids"].device]):  # Or a resumed run would draw other dropout.
                self.graph = torch.cuda.make_graphed_callables(self.logits, arguments, 1, allow_unused_input=True)
            GraphedForward.held = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        for weight in self.weights:
            if weight.grad is not None:  # The last micro-batch's lies where this one's is about to be written.
                weight.grad = weight.grad.clone()
        return TokenClassifierOutput(logits=self.graph(*arguments))
