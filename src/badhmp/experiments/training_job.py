"""The job that trains and evaluates one model."""

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

import numpy as np

from badhmp.attacks import ATTACKS, Attack, choose_windows, poison_dataset
from badhmp.attacks.stealth import measure_stealth
from badhmp.code_hash import hash_plugin
from badhmp.datasets import Dataset
from badhmp.experiments.factory_model import FactoryModel, decode_model
from badhmp.experiments.job_spec import (
    RECORD_VERSION,
    JobGenerator,
    JobOutput,
    RecordFields,
    get_versions,
    hash_settings,
)
from badhmp.predictors import NETWORKS, Architecture, NetworkPredictor, build_network
from badhmp.predictors.hardware import Hardware
from badhmp.predictors.registry import PLUGIN_KIND, find_network
from badhmp.seeds import Purpose, check_seed
from badhmp.training import checkpoint
from badhmp.training.evaluation import measure_errors
from badhmp.training.loop import Trainer
from badhmp.training.recipes import FINE_TUNING_FRACTION, Recipe, find_module_recipe, find_preset
from badhmp.training.snapshot import SnapshotError

_STEPS_PER_YIELD = {"cpu": 1, "cuda": 100}


def _get_non_default_fields(settings: Architecture | Recipe) -> RecordFields:
    defaults = {setting.name: setting.default for setting in fields(settings)}
    return {name: value for name, value in asdict(settings).items() if value != defaults[name]}


def hash_checkpoint(content: bytes) -> str:
    """The `model_hash` of a record, which every command reports for that file too."""
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True, eq=False)
class TrainingJob:
    preset: str
    architecture: Architecture
    recipe: Recipe
    seed: int
    attack: Attack | None = None
    """If None, the job does not measure CDE and BDE."""
    ratio: float = 0.0
    victim: "TrainingJob | None" = None
    """The job whose model this one fine-tunes on clean windows."""
    factory_model: FactoryModel | None = None
    """If set, it builds the network, and `architecture` only has its name."""
    plugin_hashes: dict[str, str] = field(init=False, default_factory=dict)
    """Computed on construction, so an edit during training cannot relabel the result. Built-ins have none."""

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if self.attack and self.attack.name not in ATTACKS.builtin_names:
            self.plugin_hashes["attack_hash"] = hash_plugin(ATTACKS.noun, self.attack.name)
        if not self.factory_model and self.architecture.model not in NETWORKS:
            find_network(self.architecture.model)
            self.plugin_hashes["predictor_hash"] = hash_plugin(PLUGIN_KIND, self.architecture.model)

    def get_settings(self) -> RecordFields:
        attack = self.attack
        source_hash = (
            attack and hashlib.sha256(np.stack([*attack.sources, attack.target_source]).data).hexdigest()
        )
        architecture, recipe = (
            (self.architecture, find_module_recipe(self.preset))
            if self.factory_model
            else find_preset(self.architecture.model, self.preset)
        )
        matches_preset = (self.architecture, self.recipe) == (
            architecture,
            recipe.to_fine_tuning() if self.victim else recipe,
        )
        return {
            "model": self.architecture.model,
            "preset": self.preset,
            "altered": not matches_preset,
            "attack": attack and attack.name,
            "limb": attack and attack.limb,
            "ratio": float(self.ratio),
            "seed": self.seed,
            "defence": self.victim and "fine-tuning",
            "architecture": asdict(self.architecture),
            "recipe": asdict(self.recipe),
            "source_hash": source_hash,
            **self.plugin_hashes,
            **(self.factory_model.get_settings() if self.factory_model else {}),
        }

    def compute_fingerprint(self, dataset: Dataset) -> str:
        # Fields at their default are omitted, so that adding a field does not change existing fingerprints.
        settings = self.get_settings() | {
            "architecture": _get_non_default_fields(self.architecture),
            "recipe": _get_non_default_fields(self.recipe),
        }
        return hash_settings(
            settings, dataset.digest, self.victim and self.victim.compute_fingerprint(dataset)
        )

    def count_steps(self, dataset: Dataset) -> int:
        return self.recipe.count_steps(
            round(len(dataset.train) * (FINE_TUNING_FRACTION if self.victim else 1))
        )

    def decode_record(self, content: bytes, path: Path) -> RecordFields:
        """A checkpoint stores no timing, so that equal jobs write identical files."""
        record = (
            checkpoint.decode_record(content, path)
            if self.factory_model
            else checkpoint.decode_checkpoint(content, path).record
        )
        return {**record, "model_hash": hash_checkpoint(content)}

    def run_job(
        self,
        dataset: Dataset,
        hardware: Hardware,
        inputs: Sequence[bytes] = (),
        snapshot: bytes | None = None,
    ) -> JobGenerator:
        """`inputs` is the checkpoint of `victim`, if there is one."""
        layout, windows = dataset.layout, dataset.train
        metrics: RecordFields = {}
        if inputs:
            network = decode_model(inputs[0], "the victim", self.factory_model).network
            windows = windows.select(
                choose_windows(len(windows), FINE_TUNING_FRACTION, self.seed, Purpose.TRUSTED)
            )
        else:
            network = (
                self.factory_model.build_network(self.seed, hardware.device)
                if self.factory_model
                else build_network(self.architecture, layout, self.seed)
            )
            if self.attack and self.ratio:
                poisoning = poison_dataset(dataset, self.attack, self.ratio, self.seed)
                windows = poisoning.dataset.train
                metrics["stealth"] = measure_stealth(dataset, poisoning.dataset, poisoning.window_indices)

        trainer = Trainer(
            network, windows, layout, self.recipe, self.seed, hardware, self.compute_fingerprint(dataset)
        )
        if snapshot:
            try:
                trainer.restore_state(snapshot)
            except SnapshotError as error:
                warnings.warn(
                    f"The resume snapshot is unusable: {error}. Training restarts at step 0.", stacklevel=1
                )
        while trainer.step < trainer.total_steps:
            trainer.run_steps(_STEPS_PER_YIELD[hardware.device.type])
            yield trainer
        metrics["loss"] = round(trainer.check_divergence(), 3)

        if self.attack:
            predictor = NetworkPredictor(network, layout, hardware)
            metrics["cde"] = measure_errors(predictor, dataset)
            metrics["bde"] = measure_errors(predictor, dataset, self.attack.apply_in_place)
        if self.factory_model:
            hardware = replace(hardware, dtype=self.factory_model.dtype)
        record = {
            "version": RECORD_VERSION,
            **dataset.get_provenance(),
            **self.get_settings(),
            "fingerprint": self.compute_fingerprint(dataset),
            "fps": layout.fps,
            "steps": trainer.total_steps,
            "device": hardware.describe() | {"kernels": network.backend.name},
            "versions": get_versions(),
            **metrics,
        }
        content = (
            self.factory_model.encode_checkpoint(network, record)
            if self.factory_model
            else checkpoint.encode_checkpoint(checkpoint.Checkpoint(network, layout, record))
        )
        return JobOutput(content, trainer.windows_per_second)
