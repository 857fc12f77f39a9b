"""The training data's columns and first rows, with no task and no check."""

from ..spec import Spec
from .columns import first_rows
from .opening import open_source


def preview(spec: Spec) -> tuple[list[str], list[dict[str, str]]]:
    source = open_source(spec.train, "train", spec, [])
    return list(source.columns), first_rows(source)
