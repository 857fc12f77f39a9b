"""How rows become tokens.

`encode` gives `input_ids`, `labels` and `targets`, the number of labels that count in each example. The modules
for text generation also give `encode_prompts`, the tokens to generate from, and `reference_answers`.
"""

from .translation import encode, encode_prompts, reference_answers

__all__ = ["encode", "encode_prompts", "reference_answers"]
