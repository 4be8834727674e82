"""The default repair: distill the model into a newly initialized network.

The student sees only forecasts for motion that is derived from trusted motion, so no trigger need be known.
"""

from dataclasses import dataclass

from badhmp.datasets import Windows
from badhmp.defences.audit.findings import Audit
from badhmp.defences.base import RepairMethod, RepairResult
from badhmp.defences.reference.distillation import Distillation
from badhmp.defences.repair.reinitialization import reinitialize_network
from badhmp.defences.setting import Setting
from badhmp.predictors import Predictor
from badhmp.predictors.external.module_network import ModuleNetwork
from badhmp.training.checkpoint import Checkpoint

_TRIAL_WINDOW_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class Unlearning(RepairMethod):
    version: int = 2
    distillation: Distillation = Distillation()

    def repair_predictor(
        self, predictor: Predictor, trusted: Windows, audit: Audit, setting: Setting
    ) -> RepairResult:
        learned, held_out = self.distillation.split_trusted(trusted, predictor)
        network = self.distillation.train_reference(predictor, learned, setting)
        return RepairResult(network, held_out=held_out, kept_weight_count=0)

    def repair_model(
        self, checkpoint: Checkpoint, trusted: Windows, audit: Audit, setting: Setting
    ) -> RepairResult:
        teacher = checkpoint.model(setting.hardware)
        if not isinstance(checkpoint.network, ModuleNetwork):
            return self.repair_predictor(teacher, trusted, audit, setting)
        learned, held_out = self.distillation.split_trusted(trusted, teacher)
        # A derived seed, since `setting.seed` itself may be the one that initialized the suspect model.
        rng = setting.random(1)
        trial_windows = learned[rng.randint(len(learned), size=_TRIAL_WINDOW_COUNT)]
        student, kept_count = reinitialize_network(checkpoint.network, trial_windows, int(rng.randint(2**31)))
        network = self.distillation.train_student(student, teacher, learned, setting)
        return RepairResult(network, held_out=held_out, kept_weight_count=kept_count)
