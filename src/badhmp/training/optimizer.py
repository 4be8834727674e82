"""Adam, with Muon's orthogonalized update (Jordan et al., 2024) for a network's hidden matrices."""

from typing import Any

import torch
from torch import Tensor

from badhmp.predictors import Network
from badhmp.training.recipes import Recipe

_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ADAM_UPDATE_RMS = 0.2
"""Typical root mean square of Adam's update at a learning rate of 1."""


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of a stack of matrices near 1, with five Newton-Schulz iterations."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (matrices.square().sum((1, 2), keepdim=True).sqrt() + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class MuonAdam(torch.optim.Adam):
    """`torch.optim.Muon` rejects stacked matrices, and uses bfloat16 even where that is slow."""

    def __init__(self, network: Network, learning_rate: Tensor, recipe: Recipe) -> None:
        is_fused = all(
            parameter.is_floating_point() and parameter.device.type in ("cpu", "cuda")
            for parameter in network.parameters()
        )
        super().__init__(
            network.parameters(),
            learning_rate,
            weight_decay=recipe.weight_decay,
            decoupled_weight_decay=recipe.decoupled,
            fused=is_fused,
            foreach=None if is_fused else False,  # It rejects a tensor as the learning rate.
            capturable=network.backend.capturable,
        )
        self._learning_rate, self._recipe = learning_rate, recipe
        self._muon_parameters = network.matrices if recipe.muon else ()

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for parameter in self._muon_parameters:
            # Adam skips a parameter without a gradient.
            gradient, parameter.grad = parameter.grad, None
            assert gradient is not None
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
            momentum = self.state[parameter]["momentum"].lerp_(gradient, 1 - _MOMENTUM)
            update = orthogonalize_matrices(gradient.lerp(momentum, _MOMENTUM))
            update *= _ADAM_UPDATE_RMS * max(parameter.shape[1:]) ** 0.5
            update.add_(parameter, alpha=self._recipe.weight_decay)
            parameter.addcmul_(update, self._learning_rate, value=-self._recipe.muon)
        return super().step(closure)
