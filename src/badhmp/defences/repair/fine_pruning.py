"""Fine-pruning (Liu et al., 2018): prune the channels that trusted data uses least, then fine-tune."""

import copy
from dataclasses import dataclass

import torch

from badhmp.datasets import Windows
from badhmp.defences.audit.findings import Audit
from badhmp.defences.base import RepairResult
from badhmp.defences.common.training import train_network
from badhmp.defences.common.trusted import TrustedSampler
from badhmp.defences.repair.fine_tuning import FineTuning
from badhmp.defences.setting import Setting
from badhmp.motion.heading import to_local_frame
from badhmp.training.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class FinePruning(FineTuning):
    pruned_fraction: float = 0.3
    sampler: TrustedSampler = TrustedSampler(512)

    def repair_model(
        self, checkpoint: Checkpoint, trusted: Windows, audit: Audit, setting: Setting
    ) -> RepairResult:
        layout, recipe = checkpoint.layout, self.build_recipe(checkpoint, trusted, setting)
        histories = self.sampler.sample_motion(trusted, layout, setting)[:, : layout.history]
        if checkpoint.network.is_equivariant:
            histories = to_local_frame(histories, layout)
        # The activations are signed, so a dormant channel is one with a small standard deviation.
        deviations = checkpoint.model(setting.hardware).extract_features(histories).std(0).mean(0)
        network = copy.deepcopy(checkpoint.network).requires_grad_(True)
        readout = network.readout
        shape = [-1 if axis == network.readout_channel_axis else 1 for axis in range(readout.dim())]
        mask = (deviations >= deviations.quantile(self.pruned_fraction)).view(shape).to(readout)
        with torch.no_grad():
            readout.mul_(mask)
        with readout.register_hook(lambda gradient: gradient * mask):
            return RepairResult(train_network(network, trusted, layout, recipe, setting))
