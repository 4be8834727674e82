"""Converts the state dictionaries of the authors' LTD, HRI and siMLPe."""

from collections.abc import Mapping

import torch
from torch import Tensor

from badhmp.errors import InputError
from badhmp.predictors import Hri, Ltd, Network, Simlpe

_IGNORED_SUFFIXES = ("num_batches_tracked",)


class _WeightReader:
    """Checks each tensor's shape, and tracks the keys that have not been read."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights, self.remaining_keys = (
            weights,
            {key for key in weights if not key.endswith(_IGNORED_SUFFIXES)},
        )

    def __call__(self, key: str, *shape: int) -> Tensor:
        if key not in self._weights:
            raise InputError(f"lacks the key {key!r}.")
        if (tensor := self._weights[key]).shape != shape:
            raise InputError(f"its key {key!r} has shape {tuple(tensor.shape)}; expected {shape}.")
        self.remaining_keys.discard(key)
        return tensor


def _convert_graph_weights(network: Ltd, read_weight: _WeightReader) -> dict[str, Tensor]:
    graph, node_count = network.graph, network.nodes
    (input_size, width), output_size = graph.entry_weight.shape, len(graph.exit_bias)
    prefix = "gcn." if isinstance(network, Hri) else ""
    layer_templates = ["{}1"] + [
        f"gcbs.{block}.{{}}{position}" for block in range(graph.layer_count // 2) for position in (1, 2)
    ]

    def stack_weights(module_type: str, name: str, *shape: int, start_index: int = 0) -> Tensor:
        return torch.stack(
            [
                read_weight(f"{prefix}{template.format(module_type)}.{name}", *shape)
                for template in layer_templates[start_index:]
            ]
        )

    def stack_norm_weights(name: str) -> Tensor:
        return stack_weights("bn", name, node_count * width).view(graph.gain.shape)

    state = {
        "graph.entry_adjacency": read_weight(f"{prefix}gc1.att", node_count, node_count),
        "graph.entry_weight": read_weight(f"{prefix}gc1.weight", input_size, width),
        "graph.adjacency": stack_weights("gc", "att", node_count, node_count, start_index=1),
        "graph.weight": stack_weights("gc", "weight", width, width, start_index=1),
        "graph.gain": stack_norm_weights("weight"),
        "graph.shift": stack_norm_weights("bias"),
        "graph.mean": stack_norm_weights("running_mean") - stack_weights("gc", "bias", width)[:, None, None],
        "graph.variance": stack_norm_weights("running_var"),
        "graph.exit_adjacency": read_weight(f"{prefix}gc7.att", node_count, node_count),
        "graph.exit_weight": read_weight(f"{prefix}gc7.weight", width, input_size)[:, :output_size],
        "graph.exit_bias": read_weight(f"{prefix}gc7.bias", input_size)[:output_size],
        "graph.dropout_state": graph.dropout_state,
    }
    for encoder_name, source_name in {"query": "convQ", "key": "convK"}.items() if prefix else ():
        for name, (index, *shape) in {"first": (0, node_count, 6), "second": (2, width, 5)}.items():
            state[f"{encoder_name}.{name}"] = (
                read_weight(f"{source_name}.{index}.weight", width, *shape).permute(2, 1, 0).flatten(0, 1)
            )
    return state


def _convert_mlp_weights(network: Simlpe, read_weight: _WeightReader) -> dict[str, Tensor]:
    (block_count, length, _), (node_count, width) = network.weight.shape, network.entry_weight.shape
    # The released file and the released code name the blocks differently.
    released_prefix = "motion_transformer.transformer"
    prefix = (
        released_prefix
        if any(key.startswith(released_prefix) for key in read_weight.remaining_keys)
        else "motion_mlp.mlps"
    )

    def stack_weights(name: str, *shape: int) -> Tensor:
        return torch.stack([read_weight(f"{prefix}.{block}.{name}", *shape) for block in range(block_count)])

    stack_weights("fc0.fc.bias", length)  # Validated but unused: the layer norm removes it.
    return {
        "entry_weight": read_weight("motion_fc_in.weight", width, node_count).T,
        "entry_bias": read_weight("motion_fc_in.bias", width),
        "weight": stack_weights("fc0.fc.weight", length, length),
        "gain": stack_weights("norm0.alpha", 1, width, 1).flatten(1),
        "shift": stack_weights("norm0.beta", 1, width, 1).flatten(1),
        "exit_weight": read_weight("motion_fc_out.weight", node_count, width).T,
        "exit_bias": read_weight("motion_fc_out.bias", node_count),
    }


def convert_state_dict(network: Network, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dictionary for `network` that computes what the authors' network of the same shape does."""
    read_weight = _WeightReader(weights)
    assert isinstance(network, Ltd | Simlpe)
    state = (
        _convert_graph_weights(network, read_weight)
        if isinstance(network, Ltd)
        else _convert_mlp_weights(network, read_weight)
    )
    if read_weight.remaining_keys:
        raise InputError(f"has the unknown key {min(read_weight.remaining_keys)!r}.")
    return state
