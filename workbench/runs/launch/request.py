"""What it takes to start a run's script: where, on how many devices, and with which flags."""

from dataclasses import dataclass, field
from typing import Any

from ... import hardware
from ...errors import UserError
from ...spec import Spec
from ..store.script_config import world_size
from . import slurm


@dataclass(frozen=True)
class LaunchRequest:
    devices: int | list[int]  # On each node.
    nodes: int = 1
    through_slurm: bool = False
    slurm_options: dict[str, str | int] = field(default_factory=dict)
    on_gpus: bool = False
    sync_path: str = ""
    can_resume: bool = False
    flags: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, script: str, config: dict[str, Any], spec: Spec | None) -> "LaunchRequest":
        """The script's Config takes precedence. The spec adds the settings that no script has, such as Slurm's."""
        world_size(config)  # Raises if `devices` is neither a count nor a list.
        devices = config.get("devices", 1)
        nodes = spec.nodes if spec else config.get("nodes", 1)
        spec = spec or Spec()
        return cls(
            devices=list(devices) if isinstance(devices, tuple) else devices,
            nodes=nodes if type(nodes) is int else 1,
            through_slurm=spec.slurm,
            slurm_options=spec.slurm_options,
            on_gpus=bool(spec.gpu or hardware.detect().gpus),
            sync_path=str(config.get("sync_path") or ""),
            can_resume="resume" in config or "--resume" in script,
        )

    @property
    def ranks_per_node(self) -> int:
        return self.devices if isinstance(self.devices, int) else len(self.devices)

    def require_launcher(self) -> None:
        if self.through_slurm and not slurm.is_present():
            raise UserError(
                "slurm is on, but this machine has no sbatch. Launch from the cluster's login node, or write the "
                "files to take there with `workbench export-cluster`."
            )
        if self.nodes > 1 and not self.through_slurm:
            raise UserError(
                f"nodes is {self.nodes}, and only Slurm can start other machines. Set slurm = true, set nodes = 1, or "
                "get the command for each node from `workbench export-cluster`."
            )
