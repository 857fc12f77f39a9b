"""The files with which a multimodal model takes images and audio."""

import shutil
from pathlib import Path

from transformers import CONFIG_MAPPING
from transformers.utils import cached_file

from ..choices import chosen
from ..job.config import Config

PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


def copy_processor_files(cfg: Config, folder: Path) -> None:
    """They are copied and not loaded, since a processor may need libraries that training on text does not."""
    if cfg.model in CONFIG_MAPPING and not Path(cfg.model).is_dir():  # It was built from an architecture's name.
        return
    names = list[str](PROCESSOR_FILES)
    if chosen.chat_template in ("", "model"):
        names.append("chat_template.json")  # A processor prefers this one to the template that the tokenizer saves.
    # A network that has failed by now must not cost the trained model.
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    for name in names:
        if source := cached_file(cfg.model, name, revision=cfg.revisions.get(cfg.model), **lenient):
            shutil.copyfile(source, folder / name)
