"""Saving a whole model in transformers' format, with only a little of it in memory at any time."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ..common import Model
from .signals import heartbeat
from .sizes import SHARD_BYTES
from .token_rows import ROW_CHANGES


def save_all_but_weights(model: Model, folder: Path, dtype: torch.dtype) -> tuple[dict[str, str], dict[str, Tensor]]:
    """transformers saves the model with a stand-in for each weight, which shows the names that it would keep.

    Gives the name to save each weight under, by its name in named_parameters, and the buffers to save.
    """
    first = {id(weight): name for name, weight in model.named_parameters()}
    tied = {name: first[id(weight)] for name, weight in model.named_parameters(remove_duplicate=False)}
    # A tied weight goes in as one tensor under each of its names, which is how transformers knows it for one.
    stand_ins = {name: torch.zeros(1) for name in first.values()}
    state = {name: stand_ins[tied[name]] if name in tied else value for name, value in model.state_dict().items()}
    state = {name: value for name, value in state.items() if not name.endswith(ROW_CHANGES)}
    model.save_pretrained(folder, state_dict=dict(state), save_original_format=False)
    with safe_open(folder / "model.safetensors", "pt") as file:
        kept = file.keys()
    (folder / "model.safetensors").unlink()
    model.config.dtype = dtype
    model.config.save_pretrained(folder)
    buffers = {name: state[name].cpu() for name in kept if name not in tied}
    return {tied[name]: name for name in kept if name in tied}, buffers


def conversion_group(name: str) -> str:
    """A model's files may join weights that it keeps apart, such as q, k and v. Those share a block or a module."""
    block = re.match(r".*?\.\d+\.", name)
    return block[0] if block else name.rsplit(".", 2)[0]


def in_original_format(
    model: Model, names: list[str], weights: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """The weights as the model's own files hold them, such as each expert by itself."""
    sizes, groups = Counter(map(conversion_group, names)), defaultdict[str, dict[str, Tensor]](dict)
    for name, value in weights:
        groups[key := conversion_group(name)][name] = value
        if len(groups[key]) == sizes[key]:
            yield from revert_weight_conversion(model, groups.pop(key)).items()
            del sizes[key]
    assert not sizes, f"Some weights of {min(sizes)} were not saved."


def save_in_shards(model: Model, folder: Path, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> None:
    """As save_pretrained does. `weights` gives each of named_parameters in turn, whole and on the CPU."""
    names, buffers = save_all_but_weights(model, folder, dtype)
    renamed = chain(buffers.items(), ((names[name], value) for name, value in weights if name in names))
    places, shard, count, size, total = dict[str, int](), dict[str, Tensor](), 1, 0, 0
    for name, value in in_original_format(model, [*buffers, *names.values()], renamed):
        if shard and size + value.nbytes > SHARD_BYTES:
            save_file(shard, folder / f"shard-{count}", {"format": "pt"})
            shard, count, size = {}, count + 1, 0
        assert name not in places, f"{name} was converted from only some of its parts."
        places[name], shard[name], size, total = count, value.contiguous(), size + value.nbytes, total + value.nbytes
        heartbeat.set()
    save_file(shard, folder / f"shard-{count}", {"format": "pt"})
    files = [f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)]
    for number, file in enumerate(files, 1):
        (folder / f"shard-{number}").rename(folder / (file if count > 1 else "model.safetensors"))
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": {name: files[n - 1] for name, n in places.items()}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))
