"""The paper's defence, more training on trusted data, also with sharpness-aware steps (Zhu et al., 2023)."""

import copy
from dataclasses import dataclass, replace

from badhmp.datasets import Windows
from badhmp.defences.audit.findings import Audit
from badhmp.defences.base import RepairMethod, RepairResult
from badhmp.defences.common.training import ShortTraining, train_network
from badhmp.defences.setting import Setting
from badhmp.training.checkpoint import Checkpoint
from badhmp.training.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class FineTuning(RepairMethod):
    sharpness: float = 0.0
    """`Recipe.sharpness`. At 0 the steps are ordinary ones."""
    fallback_training: ShortTraining = ShortTraining()
    """For a checkpoint that does not record its recipe."""

    def build_recipe(self, checkpoint: Checkpoint, trusted: Windows, setting: Setting) -> Recipe:
        """The paper's fine-tuning, in proportion to the recipe that trained `checkpoint`."""
        if "recipe" in checkpoint.record:
            recipe = Recipe(**checkpoint.record["recipe"]).to_fine_tuning()
        else:
            recipe = self.fallback_training.calibrate_recipe(checkpoint, trusted, setting)
        return replace(recipe, sharpness=self.sharpness)

    def repair_model(
        self, checkpoint: Checkpoint, trusted: Windows, audit: Audit, setting: Setting
    ) -> RepairResult:
        recipe, network = self.build_recipe(checkpoint, trusted, setting), copy.deepcopy(checkpoint.network)
        return RepairResult(train_network(network, trusted, checkpoint.layout, recipe, setting))
