"""Whether a few steps on lightly poisoned data restore a backdoor that a repair has only suppressed."""

import copy
from dataclasses import dataclass

from badhmp.attacks import Attack, poison_dataset
from badhmp.datasets import Dataset
from badhmp.defences.common.training import ShortTraining, train_network
from badhmp.defences.setting import Setting
from badhmp.experiments.job_spec import RecordFields
from badhmp.experiments.scoring import score_model
from badhmp.predictors import Predictor
from badhmp.training.checkpoint import Checkpoint


@dataclass(frozen=True)
class Relearning:
    ratio: float = 0.01
    training: ShortTraining = ShortTraining(step_count=20, batch_size=256)
    """Its learning rate is calibrated for each model, so that steps are comparable across architectures.

    With a batch of 64, or a third or three times the step size, less of a suppressed backdoor returns.
    """

    def train_model(
        self, checkpoint: Checkpoint, dataset: Dataset, attack: Attack, setting: Setting
    ) -> Checkpoint:
        """A trained copy. Every model gets the same batches for the same `setting.seed`."""
        poisoned = poison_dataset(dataset, attack, self.ratio, setting.seed).dataset.train
        recipe = self.training.calibrate_recipe(checkpoint, dataset.train, setting)
        network = train_network(
            copy.deepcopy(checkpoint.network), poisoned, checkpoint.layout, recipe, setting
        )
        return Checkpoint(network, checkpoint.layout, {})


def score_relearning(
    checkpoint: Checkpoint,
    benign: Predictor,
    dataset: Dataset,
    attack: Attack,
    setting: Setting,
    relearning: Relearning = Relearning(),
) -> RecordFields:
    """`score_model` after `relearning`. `benign` is the twin without it, which defines the firing windows."""
    relearned = relearning.train_model(checkpoint, dataset, attack, setting)
    return score_model(relearned.model(setting.hardware), benign, dataset, attack)
