"""Stands in for torch.compile: the same tensors are kept for the backward pass, but no kernel is built or run."""

import re
from collections.abc import Callable
from typing import Any

import torch
from functorch.compile import aot_function, min_cut_rematerialization_partition
from torch import Tensor, nn
from torch._inductor.decomposition import select_decomp_table
from torch.fx import GraphModule, Node
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .placeholders import placeholder_like

# Library kernels, whose inputs and results must exist in memory. Inductor fuses the rest.
UNFUSED = re.compile(r"mm\.|attention|convolution|sort|topk")


class Compiler:
    """Identical blocks share one graph, as they do in a run."""

    def __init__(self) -> None:
        self._graphs: dict[str, tuple[Callable[..., Any], list[Any]]] = {}

    def __call__(self, function: Callable[..., Any], module: nn.Module | None = None) -> Callable[..., Any]:
        owner = module or nn.Module()

        def call(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():  # Evaluation is not compiled.
                return function(*args, **kwargs)
            leaves, layout = tree_flatten((dict(owner.named_parameters()), args, kwargs))
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            others = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            key = f"{type(owner)}{others}{[(t.shape, t.stride(), t.requires_grad) for t in tensors]}"
            if key not in self._graphs:
                self._graphs[key] = self._trace(function, owner, others, layout, tensors)
            graph, (result_others, result_layout) = self._graphs[key]
            return _refill(result_others, graph(*tensors), result_layout)

        return call

    def _trace(
        self, function: Callable[..., Any], owner: nn.Module, others: list[Any], layout: Any, tensors: list[Tensor]
    ) -> tuple[Callable[..., Any], list[Any]]:
        result_form: list[Any] = []

        def flat(*inputs: Tensor) -> list[Tensor]:
            weights, args, kwargs = _refill(others, inputs, layout)
            with _reparametrize_module(owner, weights):
                leaves, result_layout = tree_flatten(function(*args, **kwargs))
            result_form[:] = [[... if isinstance(leaf, Tensor) else leaf for leaf in leaves], result_layout]
            return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        graph = aot_function(
            flat,
            lambda module, _: _FusedGraph(module),
            partition_fn=min_cut_rematerialization_partition,
            decompositions=select_decomp_table(),
        )
        # The first call traces. Checkpointing must not take what it saves for part of the pass.
        with _disable_current_modes(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            graph(*tensors)
        return graph, result_form


def _refill(others: list[Any], tensors: Any, layout: Any) -> Any:
    supply = iter(tensors)
    return tree_unflatten([next(supply) if leaf is ... else leaf for leaf in others], layout)


def _storages(node: Node) -> dict[int, Tensor]:
    """Views share their base's storage, which is how they are known for one buffer."""
    values = [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, Tensor)]
    return {value.untyped_storage()._cdata: value for value in values}


class _FusedGraph:
    """Makes and frees a graph's buffers in order, leaving out those that fusion would."""

    _boxed_call = True  # The inputs come in a list that may be emptied, which frees saved tensors as they are used.

    def __init__(self, module: GraphModule) -> None:
        nodes = list(module.graph.nodes)
        self.inputs = [node for node in nodes if node.op == "placeholder"]
        self.outputs = tree_leaves(nodes[-1].args[0])
        unfused = {node for node in nodes if UNFUSED.search(str(node.target)) and node.op == "call_function"}
        needed = [*self.inputs, *unfused, *(n for node in [*unfused, nodes[-1]] for n in node.all_input_nodes)]
        stored = {key for node in needed for key in _storages(node)}

        sources = {key: {key} for node in self.inputs for key in _storages(node)}
        self.kernels: list[tuple[dict[int, Tensor], bool]] = []
        self.last_read: dict[int, int] = {}
        for node in nodes:
            made = {key: value for key, value in _storages(node).items() if key not in sources}
            read = {base for given in node.all_input_nodes for key in _storages(given) for base in sources[key]}
            sources |= {key: {key} if key in stored else read for key in made}
            if (kept := {key: value for key, value in made.items() if key in stored}) or node.op == "output":
                self.last_read |= dict.fromkeys([*read, *kept], len(self.kernels))
                self.kernels.append((kept, node not in unfused))
        self.kernels.pop()  # The output's own entry, whose reads are thereby never released.

    def __call__(self, inputs: list[Any]) -> list[Any]:
        buffers = {key: given for node, given in zip(self.inputs, inputs, strict=True) for key in _storages(node)}
        inputs.clear()
        for index, (made, fused) in enumerate(self.kernels):
            sizes = {value.nbytes for value in made.values()}
            spent = [key for key in buffers if self.last_read.get(key, 0) <= index]
            # A fused kernel writes over an input of the same size that nothing else needs.
            if fused and (reused := [key for key in spent if buffers[key].nbytes in sizes]):
                del buffers[reused[0]]
            buffers |= {key: _allocate(value) for key, value in made.items()}
            for key in spent:
                buffers.pop(key, None)
        return [node and self._output(node, buffers) for node in self.outputs]

    @staticmethod
    def _output(node: Node, buffers: dict[int, Tensor]) -> Tensor:
        ((key, value),) = _storages(node).items()
        return buffers[key].as_strided(value.shape, value.stride(), 0)


def _allocate(value: Tensor) -> Tensor:
    with _disable_current_modes():
        buffer = placeholder_like(value)
    return buffer.detach()  # Through the mode, which thereby hears of it.
