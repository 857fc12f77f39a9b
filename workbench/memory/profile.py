"""What is known of a model's memory, in a form that gives the bytes for any batch at once."""

from dataclasses import dataclass
from typing import Literal

# Bytes as a polynomial: the powers of (rows, input tokens, target tokens), and each term's coefficient.
Powers = tuple[int, int, int]
Bytes = dict[Powers, float]
# A forward and backward pass in order: up to the head, through it both ways, back through the blocks, the embeddings.
Phase = Literal["forward", "head", "backward", "embeddings"]


@dataclass(frozen=True)
class Shape:
    rows: int
    length: int
    target_length: int = 0  # Of an encoder-decoder's targets.
    filled: float = 1  # With the padding taken out, the tokens would fill this share of the rows.

    def size(self, polynomial: Bytes) -> float:
        return sum(
            factor * (self.filled * self.rows) ** rows * self.length**inputs * self.target_length**targets
            for (rows, inputs, targets), factor in polynomial.items()
        )


@dataclass(frozen=True)
class Moment:
    """A point at which the memory of a forward and backward pass may peak."""

    phase: Phase
    live: Bytes  # Everything but weights, and the gradients that they have been handed.
    gradients: float  # The share of the trained parameters that have their gradient by now.

    @property
    def stage(self) -> tuple[Phase, bool]:
        return self.phase, self.gradients > 0.5


@dataclass(frozen=True)
class Part:
    parameters: int
    trained: int
    quantizable: int = 0  # Those in the blocks' frozen linear layers and stacked experts.
    experts: int = 0  # Those of the quantizable ones that are in stacked experts, which only nf4 takes.

    @property
    def frozen(self) -> int:
        return self.parameters - self.trained


@dataclass(frozen=True)
class Weights:
    whole: Part
    block: Part  # The largest.
    outside: Part  # What is in no block: embeddings, the head and final norms.
    largest: Part  # The largest single weight, and the largest trained one.
    largest_in_block: int
    embedding: int  # The table that may be left on the host, or 0.
    pinning: float  # By what factor the weights grow if each is rounded up to a power of two.
    adapter_width: int  # LoRA's parameters for each unit of its rank.
    largest_linear: int = 0  # Of the quantizable weights, the most that a linear layer dequantizes at once.
    largest_experts: int = 0  # And the most that stacked experts do.
    expert_weights: int = 0  # Of all stacked experts, frozen or not.
    expert_matrices: int = 0

    def dequantized(self, quantize: str) -> int:
        """The most weights that exist in the model's dtype as well, for the length of one product."""
        return {"none": 0, "int8": self.largest_linear}.get(quantize, max(self.largest_linear, self.largest_experts))


@dataclass(frozen=True)
class Profile:
    weights: Weights
    training: dict[tuple[bool, bool], list[Moment]]  # By whether the blocks are compiled, and checkpointed.
    evaluation: list[Moment]
    flops: Bytes  # Of a forward and backward pass.
    layers: int
    width: int
    cache_width: int  # Numbers kept for each token while generating.
    itemsize: int  # Of the precision that was traced.
    can_checkpoint: bool = True
    failure: str = ""  # Why the model could not be traced, if its moments are only a rule of thumb.
