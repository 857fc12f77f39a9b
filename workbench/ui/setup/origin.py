"""The preset that the form started from, whose settings may not suit the user's own model or data."""

from collections.abc import Container
from typing import Any

from ...planning.problems import Problem
from ...presets import JOBS, PRESETS, STARTER
from ...spec import Spec, changed_keys
from .. import form
from ..labels import title
from ..wording import listed

LANGUAGES = ("source_language", "target_language")
# The settings that go with a preset's model and with its data.
BOUND_TO = {
    "model": ("init", "model_overrides", "tokenizer", "dropout", *LANGUAGES),
    "train": ("test", "text", "target", "prompt", "max_rows", *LANGUAGES),
}
# The starter and the laptop sizes also have settings that only keep them small and quick.
ALSO_IF_SMALL = {
    "model": ("learning_rate", "max_length"),
    "train": ("max_length", "max_steps", "eval_every", "validation_share"),
}
SMALL = (STARTER, *(laptop for _, laptop in JOBS.values()))


class Origin:
    def __init__(self, name: str, inherited: list[str] | None = None) -> None:
        self.name, self._preset = name, PRESETS.get(name, Spec())
        # The preset's keys that the user has not touched.
        self.inherited = list(changed_keys(self._preset)) if inherited is None else inherited
        self.were_reset: dict[str, list[str]] = {}  # By the key whose change reset them.

    @classmethod
    def of(cls, spec: Spec) -> "Origin":
        return cls(next((name for name, preset in PRESETS.items() if preset == spec), ""))

    def follow(self, spec: Spec, touched: Container[str] = ()) -> None:
        self.inherited = [
            key for key in self.inherited if key not in touched and getattr(spec, key) == getattr(self._preset, key)
        ]

    def resets(self, changed: str) -> dict[str, Any]:
        """The defaults of the inherited settings that go with the key `changed`."""
        bound = BOUND_TO.get(changed, ()) + ALSO_IF_SMALL.get(changed, ()) * (self._preset in SMALL)
        return {key: form.default(key) for key in bound if key in self.inherited}

    def restored(self, changed: str, spec: Spec) -> dict[str, Any]:
        """What was reset, if `spec` has the preset's own model or data again, and the user has not set it since."""
        if not self.name or getattr(spec, changed) != getattr(self._preset, changed):
            return {}
        keys = [key for key in self.were_reset.get(changed, []) if getattr(spec, key) == form.default(key)]
        return {key: getattr(self._preset, key) for key in keys}

    @property
    def owner(self) -> str:
        return "the starter job" if self._preset == STARTER else "the preset"

    def warning(self, spec: Spec) -> tuple[Problem, str] | None:
        """A problem and its button, for what no change in the form has reset. A cell may have set the spec."""
        left = {
            key: value
            for changed in BOUND_TO
            if getattr(spec, changed) != getattr(self._preset, changed)
            for key, value in self.resets(changed).items()
        }
        if left:
            message = f"These settings are left over from {self.owner}: {listed(list(map(title, left)))}."
            return Problem("warning", message, left), "Reset these"
        if self._preset == STARTER and {"model", "init"} <= set(self.inherited) and spec.train != STARTER.train:
            message = "The model is still the starter job's, which is tiny and has random weights."
            changes = self.resets("model") | {"model": form.default("model")}
            return Problem("warning", message, changes), "Use a pretrained model"
        return None

    def laptop_size(self, spec: Spec) -> str:
        """The name of the smaller version, while the form holds a full-size preset's model and data."""
        is_same_job = (spec.model, spec.train) == (self._preset.model, self._preset.train)
        job, _, size = self.name.rpartition(", ")
        return f"{job}, laptop size" if size == "full size" and is_same_job else ""
