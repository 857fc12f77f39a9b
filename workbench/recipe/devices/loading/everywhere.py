from lightning.fabric import Fabric

from ...config import Config
from ...kinds import Model
from ...model.building import build_model


def load_model(cfg: Config, fabric: Fabric) -> Model:
    with fabric.rank_zero_first(local=True):  # One download a node.
        return build_model(cfg)
