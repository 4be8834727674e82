"""One training step: the same network, batch, clipping and optimizer in every variant."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from badhmp.datasets import Windows
from badhmp.motion import Convention, Layout, Skeleton
from badhmp.predictors import Architecture, build_network
from badhmp.predictors.hardware import Hardware
from badhmp.training.loop import Trainer
from badhmp.training.recipes import Recipe, find_preset
from benchmarks.plain import PLAIN, compute_mean_distance
from benchmarks.timing import benchmark_interleaved, measure_seconds

_MIN_ROUND_SECONDS = {"cpu": 4.0, "cuda": 0.3}
"""Minimum time for one variant. Training runs consecutive steps, and a single step would have cold caches."""


@dataclass(frozen=True)
class Case:
    model: str = "ltd"
    joint_count: int = 22
    batch_size: int = 256
    width: int = 256

    def __str__(self) -> str:
        return f"{self.model.upper()}, {self.joint_count} joints, batch {self.batch_size}, width {self.width}"

    def get_settings(self) -> tuple[Architecture, Recipe]:
        architecture, recipe = find_preset(self.model, "paper")
        return replace(architecture, width=self.width), replace(recipe, batch=self.batch_size, epochs=1e4)


def generate_random_windows(joint_count: int, window_count: int = 4096) -> tuple[Layout, Windows]:
    layout = Layout(
        Skeleton(tuple(map(str, range(joint_count))), tuple(range(-1, joint_count - 1))),
        convention=Convention(root="removed"),
    )
    rng = np.random.default_rng(0)
    frames = rng.normal(0, 300, (joint_count, 3)) + rng.normal(
        0, 5, (window_count + layout.length, joint_count, 3)
    ).cumsum(0)
    return layout, Windows(
        (frames.astype(np.float32),), np.arange(window_count), np.zeros(window_count, np.int64), layout.length
    )


def build_plain_step(case: Case, hardware: Hardware, *, compiled: bool) -> Callable[[], object]:
    """Eager float32, or compiled with autocast, a fused optimizer and, on a GPU, one graph for the step."""
    architecture, recipe = case.get_settings()
    layout, windows = generate_random_windows(case.joint_count)
    device, is_captured = hardware.device, compiled and hardware.device.type == "cuda"
    batch = torch.from_numpy(windows[: case.batch_size]).flatten(2).to(device)
    network = PLAIN[case.model](architecture, 3 * case.joint_count, layout.history, layout.future).to(device)
    optimizer = torch.optim.Adam(
        network.parameters(), recipe.rate, fused=compiled or None, capturable=is_captured
    )

    def compute_loss() -> torch.Tensor:
        with torch.autocast(
            device.type, torch.bfloat16, compiled and hardware.dtype == torch.bfloat16, False
        ):
            return compute_mean_distance(network(batch[:, : layout.history]).float(), batch)

    forward = torch.compile(compute_loss, dynamic=False) if compiled else compute_loss

    def run_step() -> None:
        optimizer.zero_grad()
        forward().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), recipe.clip)
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()) if is_captured else contextlib.nullcontext():
        measure_seconds(run_step, 3 if is_captured else 1)
    if not is_captured:
        return run_step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_step()
    return lambda: (run_step, graph.replay())  # `run_step` keeps the captured tensors alive.


def build_trainer(case: Case, hardware: Hardware, seed: int = 0) -> Trainer:
    architecture, recipe = case.get_settings()
    layout, windows = generate_random_windows(case.joint_count)
    trainer = Trainer(build_network(architecture, layout, seed), windows, layout, recipe, seed, hardware)
    trainer.run_steps(4 if hardware.device.type == "cuda" else 1)
    return trainer


def measure_training_step(case: Case, hardware: Hardware, *, compiled: bool = True) -> dict[str, object]:
    """Seconds per step, and the warmup time, which is mostly compilation."""
    steps_per_call = 50 if hardware.device.type == "cuda" else 1
    variants: dict[str, Callable[[], object]] = {}

    def warm_up_variant(name: str) -> None:
        if name == "tuned":
            trainer = build_trainer(case, hardware)
            variants[name] = lambda: trainer.run_steps(steps_per_call)
        else:
            variants[name] = build_plain_step(case, hardware, compiled=name == "compiled")

    names = ("plain", "compiled", "tuned") if compiled else ("plain", "tuned")
    warmup_seconds = {name: measure_seconds(lambda name=name: warm_up_variant(name)) for name in names}
    seconds = benchmark_interleaved(variants, min_seconds=_MIN_ROUND_SECONDS[hardware.device.type])
    return {
        "work": str(case),
        "seconds": seconds | {"tuned": seconds["tuned"] / steps_per_call},
        "start": warmup_seconds,
    }


def measure_concurrent_training(case: Case, hardware: Hardware, model_count: int) -> dict[str, object]:
    """Seconds for one step of one model, when several share a GPU as they do in a sweep."""
    worker_slots = []
    for seed in range(model_count):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            worker_slots.append((stream, build_trainer(case, hardware, seed)))

    def run_steps(active_count: int) -> None:
        for stream, trainer in worker_slots[:active_count] * 4:
            with torch.cuda.stream(stream):
                trainer.run_steps(50)

    seconds = benchmark_interleaved(
        {"plain": lambda: run_steps(1), "tuned": lambda: run_steps(model_count)}, round_count=3
    )
    step_seconds = {"plain": seconds["plain"] / 200, "tuned": seconds["tuned"] / 200 / model_count}
    return {"work": f"{case}: {model_count} models at once, against one", "seconds": step_seconds}
