"""Placeholders: real CPU tensors whose floats are never computed or stored.

Fake and meta tensors will not do: transformers sees them and builds masks that a real run skips, and a mixture of
experts cannot route them. Here ids, masks and control flow are real, and every large float tensor reads as zeros.
"""

import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

SMALL = 16  # Floats up to this many are computed, since code branches on them.
_zeros = [mmap.mmap(-1, 2**20)]  # Never written to, so the system gives it no memory.


def placeholder_like(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """With a storage of its own, so that its life can be followed."""
    dtype = dtype or like.dtype
    if not dtype.is_floating_point or like.numel() <= SMALL:
        return torch.empty_strided(like.shape, like.stride(), dtype=dtype).zero_()
    count = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    if count * dtype.itemsize > len(_zeros[-1]):
        _zeros.append(mmap.mmap(-1, count * dtype.itemsize))
    storage = torch.frombuffer(_zeros[-1], dtype=dtype, count=count).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, 0, like.shape, like.stride())


class PlaceholderMode(TorchDispatchMode):
    """Skips the arithmetic of every op on large floats, and tells `on_result` of each tensor that an op returns."""

    def __init__(self, on_result: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._on_result = on_result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _run(op, args, kwargs or {})
        for leaf in (result,) if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(leaf, Tensor):
                self._on_result(leaf)
        return result


_results: dict[str, Any] = {}  # Working out a result's shape is most of an op's cost, and layers repeat.


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.is_view or op is torch.ops.aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
        return op(*args, **kwargs)
    leaves, layout = tree_flatten((args, kwargs))
    if not any(isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel() > SMALL for leaf in leaves):
        return op(*args, **kwargs)
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    described = [(leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    key = f"{op}{described}{[*kwargs]}"
    if key not in _results:
        meta_args, meta_kwargs = tree_unflatten(map(_on_meta, leaves), layout)
        try:
            _results[key] = op(*meta_args, **meta_kwargs)
        except (NotImplementedError, RuntimeError):  # The result's shape depends on the values.
            return op(*args, **kwargs)
    return tree_map_only(Tensor, placeholder_like, _results[key])


def _on_meta(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
    return torch.device("meta") if isinstance(leaf, torch.device) else leaf
