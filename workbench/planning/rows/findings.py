"""What the check can find in a row, and how the plan and the viewer say it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Kind:
    title: str  # As the viewer lists it.
    message: str  # It follows "In 3 of 40 rows". `{details}` is what the rows had of this kind.
    severity: Literal["error", "warning", "note", "by share"] = "warning"


KINDS = {
    "cut": Kind(
        "Cut",
        "the text is too long and will be cut, at {limit}. The longest has {longest:,} tokens, and a higher limit "
        "keeps more of it.",
        "by share",
    ),
    "pieces": Kind(
        "In pieces",
        "the words do not fit in {limit}, so they are tagged in several pieces. No word is lost, but each piece is "
        "read without the others. The longest has {longest:,} tokens.",
        "note",
    ),
    "no_stop": Kind(
        "No stop token",
        "the stop token is cut off, so the model does not learn to stop there. Raise max_length to keep it.",
        "by share",
    ),
    "start_cut": Kind(
        "Start cut off",
        "the prompt leaves no room for the answer, so the prompt's start is cut off. Raise max_length to keep it.",
    ),
    "nothing": Kind(
        "Trains nothing",
        "there is nothing to train on: no text, no answer, or only answers that are not trained. Such rows go unused.",
    ),
    "empty": Kind("Empty answer", "an answer has no text, so the model learns to say nothing there."),
    "same_answers": Kind(
        "Same after the cut",
        "the two answers differ only beyond {limit}, so the pair teaches nothing. Raise max_length to keep it.",
    ),
    "later_answers": Kind(
        "Answers not used",
        "the chat template rewrites earlier turns between the answers, so only those before the first rewrite are "
        "compared.",
    ),
    "duplicate": Kind("Duplicate", "the row is a duplicate of an earlier one. Every copy is kept.", "note"),
    "leaked": Kind(
        "Also scored",
        "the row is also in the training data, so the {split} scores will be too good. Remove one of the copies.",
    ),
    "dropped": Kind(
        "Text dropped",
        "the chat template drops {details}. What it drops is not used. To train on it, choose another model, set "
        "chat_template to the file of a template that keeps it, or set it to false for a plain one.",
    ),
    "unused_field": Kind("Field not used", "a message has {details}, which the chat template does not use."),
    "unused_part": Kind("Part not used", "a message has content of type {details}, which is not used. Only text is."),
    "unused_turn": Kind("Turn not used", "{details} is not trained on, since no answer of the model goes with it."),
    "other_prompt": Kind(
        "Prompt differs",
        "the chat template's generation prompt differs from what it writes before a finished answer. {details} "
        "Look at these rows with `workbench examples`, or set chat_template to the file of a consistent template.",
    ),
    "split": Kind(
        "Several examples",
        "the chat template rewrites earlier turns as the conversation goes on. So that each answer follows the prompt "
        "that the model will really get, such a row becomes several examples, which take longer to train.",
    ),
    "continued": Kind(
        "Two answers",
        "an answer follows an untrained message of the assistant. It is trained as a new turn, and does not continue "
        "that message. Join the two if it should.",
    ),
    "formatted": Kind(
        "Special token",
        "a message holds {details}, which the model reads as a special token and not as text. Remove it, unless that "
        "is meant.",
    ),
    "unknown": Kind(
        "Unknown characters",
        "the tokenizer does not know some characters, and puts {details} in their place. Choose a model for this "
        "language if they matter.",
        "by share",
    ),
    "no_embedding": Kind(
        "No embedding",
        "there is the token {details}, for which the model has no embedding. Remove it from the text.",
        "error",
    ),
}
