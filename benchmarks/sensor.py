"""The guard on a sensor that drops joints, never sees an ankle, or adds noise.

python -m benchmarks.sensor MODEL --data DATA [--trusted DATA] [--attack-file FILE] --out FILE

The guard is calibrated on `--trusted`, or else on `--data`, and is measured on the test takes of `--data`.
Errors are in mm at the last forecast frame, against the clean motion.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import badhmp
from badhmp import files
from badhmp.attacks.serialization import read_attack
from badhmp.defences.guard.reference_guard import ReferenceGuard
from badhmp.defences.guard.stream import ALARM, Guard
from badhmp.motion import Positions, Skeleton
from badhmp.motion.joint_names import get_limb_chain
from badhmp.motion.metrics import compute_mpjpe

DROPOUT_PROBABILITY, NOISE_MM = 0.05, 15.0
_EPISODE_GAP_SECONDS = 1.0
_TRIGGERED_WINDOW_COUNT = 512

Corruption = Callable[[Positions, Skeleton, np.random.RandomState], Positions]


def drop_joints(frames: Positions, skeleton: Skeleton, rng: np.random.RandomState) -> Positions:
    is_dropped = rng.random_sample((*frames.shape[:-1], 1)) < DROPOUT_PROBABILITY
    return np.where(is_dropped, np.float32(np.nan), frames)


def hide_ankle(
    frames: Positions, skeleton: Skeleton, rng: np.random.RandomState, *, hides_foot: bool = False
) -> Positions:
    """Hides the left ankle and, with `hides_foot`, the joints below it."""
    ankle, hidden = get_limb_chain(skeleton, "left_leg")[-1], frames.copy()
    hidden[..., [ankle, *skeleton.get_descendants(ankle) * hides_foot], :] = np.nan
    return hidden


def add_noise(frames: Positions, skeleton: Skeleton, rng: np.random.RandomState) -> Positions:
    return frames + rng.normal(0, NOISE_MM, frames.shape).astype(np.float32)


CONDITIONS: dict[str, Corruption] = {
    "clean": lambda frames, skeleton, rng: frames,
    "dropout": drop_joints,
    "hidden_ankle": hide_ankle,
    "hidden_foot": partial(hide_ankle, hides_foot=True),
    "noise": add_noise,
}


def _measure_takes(
    guard: Guard, takes: Sequence[Positions], corrupted_takes: Sequence[Positions]
) -> dict[str, Any]:
    layout, joints = guard.layout, list(guard.layout.skeleton.predicted_joints)
    frame_count = forecast_count = alarm_count = episode_count = 0
    errors = []
    for take, corrupted in zip(takes, corrupted_takes, strict=True):
        guard.reset()
        last_alarm_index = -np.inf
        statuses = guard.replay((index / layout.fps, frame) for index, frame in enumerate(corrupted))
        for index, status in enumerate(statuses):
            frame_count += index >= layout.history - 1
            forecast_count += status.forecast is not None
            if status.state == ALARM:
                alarm_count += 1
                episode_count += index - last_alarm_index > _EPISODE_GAP_SECONDS * layout.fps
                last_alarm_index = index
            if status.forecast is not None and index + layout.future < len(take):
                errors.append(compute_mpjpe(status.forecast[-1, joints], take[index + layout.future, joints]))
    return {
        "frames": frame_count,
        "hours": round(frame_count / layout.true_fps / 3600, 4),
        "forecast_fraction": round(forecast_count / max(1, frame_count), 5),
        "false_frames": alarm_count,
        "false_episodes": episode_count,
        "error_mm": round(float(np.mean(errors)), 2) if errors else None,
    }


def measure_conditions(
    guard: Guard, takes: Sequence[Positions], triggered_histories: Positions | None = None, seed: int = 0
) -> dict[str, dict[str, Any]]:
    """The metrics for each of `CONDITIONS`. `frames` counts those after each take's warm-up.

    `takes` are clean, and `triggered_histories` is `(histories, frames, joints, 3)`. Both are in
    `guard.layout`, in mm with Y up.
    """
    guard, skeleton, results = guard.with_coordinates(units="mm", up="y"), guard.layout.skeleton, {}
    for name, corrupt_frames in CONDITIONS.items():
        rng = np.random.RandomState(seed)
        results[name] = _measure_takes(guard, takes, [corrupt_frames(take, skeleton, rng) for take in takes])
        if triggered_histories is not None:
            guard.reset()
            statuses = guard.classify_histories(corrupt_frames(triggered_histories, skeleton, rng))
            caught_count = sum(status.state == ALARM for status in statuses)
            results[name] |= {
                "triggered": len(statuses),
                "caught": caught_count,
                "caught_fraction": round(caught_count / max(1, len(statuses)), 5),
            }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    parser.add_argument("--trusted")
    parser.add_argument("--attack-file", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    dataset = badhmp.load_dataset(arguments.data)
    dataset.require_split()
    guard = badhmp.calibrate_guard(
        arguments.model, arguments.trusted or dataset, method=ReferenceGuard(), seed=arguments.seed
    )
    guard.layout.require_compatible(dataset.layout, "the trusted data", arguments.data)
    takes = [
        dataset.train.blocks[0][start : start + take.frames]
        for take, start in zip(dataset.takes, dataset.take_starts, strict=False)
        if take.split == "test"
    ]
    triggered_histories = None
    if arguments.attack_file:
        windows = dataset.test[:: max(1, len(dataset.test) // _TRIGGERED_WINDOW_COUNT)]
        triggered_histories = read_attack(arguments.attack_file).apply(windows)[:, : dataset.layout.history]
    files.write_json(arguments.out, measure_conditions(guard, takes, triggered_histories, arguments.seed))


if __name__ == "__main__":
    main()
