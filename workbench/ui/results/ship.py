"""The section that makes a model ready to serve, and reports how it answers there."""

import re
from pathlib import Path
from typing import Any

from ...runs.analysis.summary import Summary
from ..files import free_path
from ..messages import file_part
from ..wording import short_path
from .section import Section, State, why_no_model


class ShipSection(Section):
    name = "ship"

    def describe(self, run: Summary) -> State:
        from ...results.shipping.shipment import QUANTIZATIONS  # Imported here, so that the form does not wait for it.

        name = re.sub(r"[^a-z0-9_.]+", "-", self.folder.name.lower()).strip("-.")
        # A repository has no default, so that nothing is uploaded to a name that the user did not type.
        targets = {"merged": short_path(free_path(Path(f"{name}-merged").absolute())), "ollama": name, "hub": ""}
        return why_no_model(run) or {"targets": targets, "quantizations": list(QUANTIZATIONS)}

    def on_ship(self, to: str, target: str, quantize: str, private: bool) -> None:
        def work() -> State:
            from ...runs.trained.shipping import ship

            options: Any = {"merged": {}, "ollama": {"quantize": quantize or None}, "hub": {"private": private}}[to]
            shipment = ship(self.folder, to, target.strip(), on_note=self._report, **options)
            checks = [
                {"name": check.name, "passed": check.passed, "verdict": check.verdict, "detail": check.detail}
                for check in shipment.checks
            ]
            gguf, place = shipment.gguf and file_part(shipment.gguf), str(shipment.location)
            location = place and (file_part(place) if to == "merged" else {"text": place})
            report = {"to": to, "location": location, "gguf": gguf, "passed": shipment.passed}
            return {"report": report | {"checks": checks, "notes": shipment.notes}}

        self._perform("Starting…", work, report=None)
