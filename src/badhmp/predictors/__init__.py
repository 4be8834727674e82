"""Predictors map a history to a future. Networks are the trainable kind."""

from badhmp.predictors.architecture import Architecture
from badhmp.predictors.hri import Hri
from badhmp.predictors.ltd import Ltd
from badhmp.predictors.network import Network
from badhmp.predictors.network_predictor import NetworkPredictor
from badhmp.predictors.predictor import Predictor, ZeroVelocity
from badhmp.predictors.registry import NETWORKS, build_network
from badhmp.predictors.simlpe import Simlpe

__all__ = [
    "NETWORKS",
    "Architecture",
    "Hri",
    "Ltd",
    "Network",
    "NetworkPredictor",
    "Predictor",
    "Simlpe",
    "ZeroVelocity",
    "build_network",
]
