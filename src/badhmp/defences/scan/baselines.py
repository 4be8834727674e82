"""Two published scanners, which find outliers in a model's last hidden layer within each class.

Forecasting has no classes, so k-means on the future displacements defines them.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from badhmp.datasets import Windows
from badhmp.defences.base import ScanMethod
from badhmp.defences.common.pca import compute_pca
from badhmp.defences.common.training import train_network
from badhmp.defences.scan.findings import Campaign, Findings
from badhmp.defences.setting import Setting
from badhmp.errors import InputError
from badhmp.motion import Layout
from badhmp.motion.heading import to_local_frame
from badhmp.predictors import Architecture, NetworkPredictor, build_network
from badhmp.training.recipes import Recipe, find_preset

_CHUNK_SIZE = 128


def _project_onto_components(points: Tensor, component_count: int) -> Tensor:
    """The PCA coordinates of `points`, by ascending variance."""
    centered = points - points.mean(0)
    return centered @ compute_pca(centered, component_count)[1]


@dataclass(frozen=True, kw_only=True)
class ActivationScan(ScanMethod):
    """Trains a network on the windows, and selects outliers among each class's activations."""

    criterion: ClassVar[str]
    """The predicate of `Campaign.reason`."""
    model: str = "ltd"
    preset: str = "quick"
    architecture: Architecture | None = None
    recipe: Recipe | None = None
    """These two override those of `preset`."""
    class_count: int = 8
    min_class_size: int = 32
    projection_dimension: int = 128
    future_frame_stride: int = 5
    k_means_iteration_count: int = 25

    @abstractmethod
    def select_outliers(self, activations: Tensor, generator: torch.Generator) -> Tensor:
        """A mask of the suspect rows of one class's `activations`."""

    def run_k_means(self, points: Tensor, cluster_count: int, generator: torch.Generator) -> Tensor:
        """The cluster label of each point."""
        centers = points[torch.randperm(len(points), generator=generator)[:cluster_count]]
        for _ in range(self.k_means_iteration_count):
            labels = torch.cdist(points, centers).argmin(1)
            sizes = torch.bincount(labels, minlength=len(centers))[:, None]
            sums = torch.zeros_like(centers).index_add_(0, labels, points)
            centers = torch.where(sizes > 0, sums / sizes, centers)
        return labels

    def scan_windows(self, windows: Windows, layout: Layout, setting: Setting) -> Findings:
        if setting.groups:
            raise InputError(
                f"this method examines no joint groups, got groups={list(setting.groups)}. "
                "Omit groups, or use the method campaigns."
            )
        if len(windows) < (min_count := self.class_count * self.min_class_size):
            return Findings(untested=f"the data has {len(windows)} windows; expected at least {min_count}")
        architecture, recipe = find_preset(self.model, self.preset)
        network = build_network(self.architecture or architecture, layout, setting.seed)
        train_network(network, windows, layout, self.recipe or recipe, setting)
        predictor = NetworkPredictor(network, layout, setting.hardware)
        generator = torch.Generator().manual_seed(setting.seed)
        projection = torch.randn(network.activations, self.projection_dimension, generator=generator)
        activation_chunks, displacement_chunks = [], []
        for chunk in windows.chunks(_CHUNK_SIZE):
            local = to_local_frame(chunk, layout)
            histories, futures = local[:, : layout.history], local[:, layout.history :]
            activation_chunks.append(predictor.extract_features(histories).flatten(1) @ projection)
            displacements = futures[:, :: -self.future_frame_stride] - histories[:, -1:]
            displacement_chunks.append(torch.from_numpy(displacements).flatten(1))
        labels = self.run_k_means(torch.cat(displacement_chunks), self.class_count, generator)
        activations, is_outlier = torch.cat(activation_chunks), torch.zeros(len(windows), dtype=torch.bool)
        for label in range(self.class_count):
            if (class_mask := labels == label).sum() >= self.min_class_size:
                is_outlier[class_mask] = self.select_outliers(activations[class_mask], generator)
        if not len(members := is_outlier.nonzero()[:, 0].numpy()):
            return Findings()
        reason = f"{len(members):,} windows {self.criterion}."
        return Findings([Campaign(None, members, int(members[0]), reason)])


@dataclass(frozen=True, kw_only=True)
class SpectralSignatures(ActivationScan):
    """Tran et al., 2018. It always flags a fixed fraction, so its verdict is never `nothing-found`."""

    criterion = "have the largest projections onto the first principal component of their class"
    flagged_fraction: float = 0.15
    """1.5 times an assumed poisoning ratio of 10%."""

    def select_outliers(self, activations: Tensor, generator: torch.Generator) -> Tensor:
        scores = _project_onto_components(activations, 1)[:, 0].abs()
        return scores > scores.quantile(1 - self.flagged_fraction)


@dataclass(frozen=True, kw_only=True)
class ActivationClustering(ActivationScan):
    """Chen et al., 2018. It splits each class into two clusters, and flags a much smaller one."""

    criterion = "form the smaller of two activation clusters in their class"
    component_count: int = 10
    max_cluster_fraction: float = 0.35

    def select_outliers(self, activations: Tensor, generator: torch.Generator) -> Tensor:
        labels = self.run_k_means(_project_onto_components(activations, self.component_count), 2, generator)
        sizes = torch.bincount(labels, minlength=2)
        return (labels == sizes.argmin()) & (sizes.min() < self.max_cluster_fraction * len(labels))
