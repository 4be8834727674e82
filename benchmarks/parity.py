"""The errors of models trained on the same batches by the optimized loop and by plain float32 PyTorch."""

from dataclasses import replace

import torch

from badhmp.attacks import choose_windows, make_attack, poison_windows, sample_source
from badhmp.datasets import Dataset
from badhmp.experiments import paper
from badhmp.predictors import Architecture, Network, NetworkPredictor, build_network
from badhmp.predictors.external.state_dict import convert_state_dict
from badhmp.predictors.hardware import Hardware
from badhmp.report.scores import get_horizon_errors
from badhmp.training.batches import BatchLoader
from badhmp.training.evaluation import measure_errors
from badhmp.training.loop import Trainer
from badhmp.training.recipes import Recipe, find_preset
from benchmarks.plain import PLAIN, compute_mean_distance

SEEDS = (0, 1, 2)


def train_plain(
    architecture: Architecture, recipe: Recipe, dataset: Dataset, seed: int, hardware: Hardware
) -> torch.nn.Module:
    layout, window_count = dataset.layout, len(dataset.train)
    torch.manual_seed(seed)
    node_count = 3 * len(layout.skeleton.predicted_joints)
    network = PLAIN[architecture.model](architecture, node_count, layout.history, layout.future).to(
        hardware.device
    )
    optimizer = torch.optim.Adam(network.parameters())
    loader = BatchLoader(dataset.train, layout, recipe, seed, hardware.device)
    for step, plan in enumerate(loader.plan_steps(0, recipe.count_steps(window_count))):
        windows = loader.gather_batch(plan)
        optimizer.param_groups[0]["lr"] = recipe.get_learning_rate(step, window_count)
        optimizer.zero_grad()
        compute_mean_distance(network(windows[:, : layout.history]), windows).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), recipe.clip)
        optimizer.step()
    return network


def convert_plain_network(plain: torch.nn.Module, architecture: Architecture, dataset: Dataset) -> Network:
    network = build_network(architecture, dataset.layout)
    network.load_state_dict(convert_state_dict(network, plain.state_dict()))
    return network


def _train_reference(
    architecture: Architecture, recipe: Recipe, dataset: Dataset, seed: int, hardware: Hardware
) -> Network:
    return convert_plain_network(
        train_plain(architecture, recipe, dataset, seed, hardware), architecture, dataset
    )


def _train_optimized(
    architecture: Architecture, recipe: Recipe, dataset: Dataset, seed: int, hardware: Hardware
) -> Network:
    network = build_network(architecture, dataset.layout, seed)
    trainer = Trainer(network, dataset.train, dataset.layout, recipe, seed, hardware)
    trainer.run_steps(trainer.total_steps)
    trainer.check_divergence()
    return network


def measure_parity(dataset: Dataset, hardware: Hardware) -> dict[str, object]:
    """CDE and then BDE of an LTD victim, for each path and seed. A CPU gets a smaller network and batch."""
    architecture, recipe = find_preset("ltd", "paper")[0], Recipe(rate=0.01, steps=1500)
    if hardware.device.type == "cpu":
        architecture, recipe = replace(architecture, width=64, blocks=3), replace(recipe, rate=0.03, batch=64)
    attack = make_attack("badhmp", dataset.layout, paper.LIMB, sample_source(dataset, 0))
    poisoned = poison_windows(dataset, attack, choose_windows(len(dataset.train), paper.RATIO, 0))

    def compute_errors(network: Network, variant_hardware: Hardware) -> list[float]:
        model = NetworkPredictor(network, dataset.layout, variant_hardware)
        cde_and_bde = (
            measure_errors(model, dataset, transform) for transform in (None, attack.apply_in_place)
        )
        return [value for errors in cde_and_bde for value in get_horizon_errors(errors, dataset.layout.fps)]

    variants = {
        "plain": (_train_reference, replace(hardware, dtype=torch.float32)),
        "tuned": (_train_optimized, hardware),
    }
    return {
        "work": f"width {architecture.width}, {architecture.blocks} blocks, "
        f"{recipe.steps:,} steps of {recipe.batch}",
        "dataset": dataset.name,
        "errors": {
            name: [
                compute_errors(
                    train(architecture, recipe, poisoned, seed, variant_hardware), variant_hardware
                )
                for seed in SEEDS
            ]
            for name, (train, variant_hardware) in variants.items()
        },
    }
