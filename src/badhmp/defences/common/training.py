"""Training inside a defence, and choosing a learning rate for weights of unknown scale."""

import copy
from dataclasses import dataclass, replace

from badhmp.datasets import Windows
from badhmp.defences.setting import Setting
from badhmp.motion import Layout
from badhmp.motion.metrics import compute_mpjpe
from badhmp.predictors import Network, NetworkPredictor
from badhmp.training.checkpoint import Checkpoint
from badhmp.training.loop import Trainer
from badhmp.training.recipes import Recipe

_STEPS_PER_REPORT = 10


def train_network(
    network: Network, windows: Windows, layout: Layout, recipe: Recipe, setting: Setting
) -> Network:
    """Train `network` in place and return it."""
    trainer = Trainer(network, windows, layout, recipe, setting.seed, setting.hardware)
    while trainer.step < trainer.total_steps:
        trainer.run_steps(_STEPS_PER_REPORT)
        setting.report(trainer.step / trainer.total_steps, "training")
    trainer.check_divergence()
    return network


@dataclass(frozen=True)
class ShortTraining:
    """A short recipe whose learning rate is calibrated with one trial step."""

    step_count: int = 400
    batch_size: int = 64
    trial_learning_rate: float = 1e-5
    trial_window_count: int = 64
    first_step_ratio: float = 1.0
    """The change in the forecasts after one step at the calibrated rate, relative to the model's error."""
    max_learning_rate: float = 0.05

    def calibrate_recipe(self, checkpoint: Checkpoint, trusted: Windows, setting: Setting) -> Recipe:
        recipe = Recipe(self.trial_learning_rate, steps=self.step_count, batch=self.batch_size, recall=False)
        layout, stepped = checkpoint.layout, copy.deepcopy(checkpoint.network)
        single_step = replace(recipe, steps=1, schedule="paper")
        train_network(stepped, trusted, layout, single_step, replace(setting, report=Setting.report))
        # Restores the buffers, so that only the change in the parameters is measured.
        parameters = dict(stepped.named_parameters(remove_duplicate=False))
        stepped.load_state_dict(
            {name: parameters.get(name, value) for name, value in checkpoint.network.state_dict().items()}
        )
        windows = trusted[setting.random().permutation(len(trusted))[: self.trial_window_count]]
        full_precision = replace(setting.hardware, dtype=next(stepped.parameters()).dtype)
        before, after = (
            NetworkPredictor(network, layout, full_precision).forecast(windows[:, : layout.history])
            for network in (checkpoint.network, stepped)
        )
        error = float(compute_mpjpe(before, windows[:, layout.history :]).mean())
        change = float(compute_mpjpe(before, after).mean())
        learning_rate = self.trial_learning_rate * self.first_step_ratio * error / max(change, 1e-9)
        return replace(recipe, rate=min(self.max_learning_rate, learning_rate))
