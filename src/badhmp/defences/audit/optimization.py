"""Maximizes a score over the principal components of a joint group's motions."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from badhmp.defences.common.pca import compute_pca
from badhmp.defences.setting import Setting, UntestableError
from badhmp.predictors.predictor import check_forecast_finite

ScoreFunction = Callable[[Tensor, Tensor], Tensor]
"""From motions and host indices to one score for each motion."""

_WINDOWS_PER_PASS = 128


@dataclass(frozen=True)
class SearchStage:
    """Optimizes the best `candidate_count` candidates, on `host_count` new hosts at each step."""

    candidate_count: int
    host_count: int
    step_count: int
    learning_rate: float = 0.35
    regularized: bool = True


@dataclass(frozen=True)
class SearchSchedule:
    component_count: int
    stages: tuple[SearchStage, ...]


class MotionPca:
    """The principal components of `motions`. A point's coordinates are in standard deviations."""

    def __init__(self, motions: Tensor, component_count: int) -> None:
        flat = motions.flatten(1)
        self._shape, self._mean = motions.shape[1:], flat.mean(0)
        variances, self._axes = compute_pca(flat - self._mean, component_count)
        self._deviations = variances.clamp(min=1e-4).sqrt()

    def encode_motions(self, motions: Tensor) -> Tensor:
        points: Tensor = (motions.flatten(1) - self._mean) @ self._axes / self._deviations
        return points

    def decode_points(self, points: Tensor) -> Tensor:
        motions: Tensor = (self._mean + (points * self._deviations) @ self._axes.T).view(-1, *self._shape)
        return motions


@dataclass(frozen=True)
class TriggerOptimizer:
    penalty_weight: float = 0.12
    """Weight of the penalty on a candidate's PCA coordinates. At 0, out-of-distribution motion also scores
    high on benign models."""
    start_count: int = 512
    start_host_count: int = 4
    ranking_host_factor: int = 4
    """After a stage, candidates are ranked on this many times its `host_count`."""
    betas: tuple[float, float] = (0.8, 0.95)
    learning_rate_decay: float = 0.8
    """The fraction by which the learning rate falls over a stage."""
    perturbation_count: int = 4
    perturbation_size: float = 0.15
    """Of the finite differences that replace gradients, in standard deviations."""
    perturbation_learning_rate_factor: float = 0.6

    @torch.no_grad()
    def optimize_trigger(
        self,
        compute_score: ScoreFunction,
        pool: Tensor,
        starts: Tensor,
        host_count: int,
        schedule: SearchSchedule,
        setting: Setting,
        *,
        use_gradients: bool,
    ) -> tuple[Tensor, float]:
        """The best motions in the span of `pool`, in descending order, and the objective of the first.

        The second half of the hosts is held out for that final value.
        """
        pca, device = MotionPca(pool, schedule.component_count), pool.device
        generator = torch.Generator().manual_seed(setting.seed)
        # Non-finite if any score so far was, so that the device synchronizes only once a stage.
        score_sum = pool.new_zeros(())

        def compute_objective(points: Tensor, host_indices: Tensor, regularized: bool = True) -> Tensor:
            if time.monotonic() > setting.deadline:
                raise UntestableError("the search exceeded max_seconds")
            chunks = points.split(max(1, _WINDOWS_PER_PASS // len(host_indices)))
            scores = torch.cat([compute_score(pca.decode_points(chunk), host_indices) for chunk in chunks])
            score_sum.add_(scores.detach().sum())
            return scores - self.penalty_weight * regularized * torch.log1p(2 * points.square().mean(1))

        def compute_gradients(points: Tensor, host_indices: Tensor, regularized: bool) -> Tensor:
            if use_gradients:
                with torch.enable_grad():
                    objective = compute_objective(points.requires_grad_(), host_indices, regularized)
                    return torch.autograd.grad(objective.sum(), points)[0]
            directions = torch.randn(self.perturbation_count, *points.shape, generator=generator).to(device)
            perturbed = points + self.perturbation_size * torch.stack([directions, -directions])
            objectives = compute_objective(perturbed.flatten(0, 2), host_indices, regularized)
            plus, minus = objectives.view(*perturbed.shape[:3], 1)
            return torch.mean((plus - minus) * directions, 0)

        def sample_hosts(count: int) -> Tensor:
            return torch.randperm(host_count // 2, generator=generator)[:count].to(device)

        points = pca.encode_motions(starts[: self.start_count])
        objectives = compute_objective(points, sample_hosts(self.start_host_count))
        for stage in schedule.stages:
            check_forecast_finite(score_sum)
            order = objectives.argsort(descending=True)
            points, discarded = points[order[: stage.candidate_count]], points[order[stage.candidate_count :]]
            optimizer = torch.optim.Adam([points], betas=self.betas, maximize=True)
            for step in range(stage.step_count):
                learning_rate = stage.learning_rate * (1 - self.learning_rate_decay * step / stage.step_count)
                factor = 1 if use_gradients else self.perturbation_learning_rate_factor
                optimizer.param_groups[0]["lr"] = learning_rate * factor
                points.grad = compute_gradients(points, sample_hosts(stage.host_count), stage.regularized)
                optimizer.step()
            objectives = compute_objective(points, sample_hosts(self.ranking_host_factor * stage.host_count))
        held_out = torch.arange(host_count // 2, host_count, device=device)
        objectives, order = compute_objective(points, held_out).sort(descending=True)
        check_forecast_finite(score_sum)
        return pca.decode_points(torch.cat([points[order], discarded])), float(objectives[0])
