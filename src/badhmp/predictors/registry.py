"""The trainable predictors by name: built-in networks and plug-ins."""

from badhmp.errors import InputError
from badhmp.motion import Layout
from badhmp.plugins import list_plugins, load_plugin
from badhmp.predictors.architecture import Architecture
from badhmp.predictors.hri import Hri
from badhmp.predictors.limits import MAX_BYTES, MAX_STEP_FRAMES, check_layout
from badhmp.predictors.ltd import Ltd
from badhmp.predictors.network import Network
from badhmp.predictors.simlpe import Simlpe

NETWORKS: dict[str, type[Network]] = {"ltd": Ltd, "hri": Hri, "simlpe": Simlpe}
PLUGIN_KIND = "predictor"
"""A plug-in of this kind is a `Network` subclass, or a function from a `Layout` to a predictor."""
_WEIGHT_COUNT_TOLERANCE = 1 << 20
"""A file that lacks a few tensors passes the size check, so that the error can name them."""


def is_network(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Network)


def find_network(name: str) -> type[Network]:
    network_type: type[Network] = NETWORKS.get(name) or load_plugin(PLUGIN_KIND, name)
    if not is_network(network_type):
        names = ", ".join([*NETWORKS, *list_plugins(PLUGIN_KIND)])
        raise InputError(f"unknown trainable model {name!r}. Choose from {names}.")
    return network_type


def build_network(
    architecture: Architecture, layout: Layout, seed: int = 0, *, stored_weight_count: int | None = None
) -> Network:
    """For a network that is read from a file, `stored_weight_count` bounds what is allocated."""
    check_layout(layout)
    network_type, node_count = find_network(architecture.model), 3 * len(layout.skeleton.predicted_joints)
    frame_count = min(architecture.context, layout.history) + min(
        architecture.step or layout.future, layout.future
    )
    if frame_count > MAX_STEP_FRAMES:
        raise InputError(f"context + step is {frame_count:,} frames, past the limit of {MAX_STEP_FRAMES:,}.")
    weight_count = network_type.estimate_weight_count(architecture, node_count, frame_count)
    dimension_sum = node_count + architecture.width + min(architecture.coefficients, layout.length)
    if max(8 * architecture.blocks * dimension_sum**2, 4 * weight_count) > MAX_BYTES:
        raise InputError(f"the network is past the limit of {MAX_BYTES >> 30} GiB.")
    if stored_weight_count is not None and weight_count > 2 * stored_weight_count + _WEIGHT_COUNT_TOLERANCE:
        raise InputError(
            f"its architecture has about {weight_count:,} weights, but it stores {stored_weight_count:,}."
        )
    return network_type(architecture, node_count, layout.history, layout.future, seed)
