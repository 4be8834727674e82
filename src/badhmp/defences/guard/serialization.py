"""A guard as a safetensors file. For a `NetworkPredictor`, the file is that model's checkpoint too."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from badhmp import files
from badhmp.defences.guard.limb_swap import DetectorParameters, LimbSwapDetector
from badhmp.defences.guard.reference_guard import ReferenceDetector
from badhmp.defences.guard.sensor_statistics import get_sensor_shapes
from badhmp.defences.guard.stream import Detector, Guard
from badhmp.defences.reference.alarm import AlarmThreshold
from badhmp.errors import InputError, prefix_errors
from badhmp.motion import Layout
from badhmp.predictors import NETWORKS, Architecture, NetworkPredictor, Predictor, build_network
from badhmp.predictors.external.weights import copy_weights
from badhmp.predictors.hardware import Hardware
from badhmp.predictors.limits import check_layout
from badhmp.training import checkpoint

VERSION = 3
_LIMB_SWAP_VERSION = 2
"""The last version that holds a `LimbSwapDetector`."""
_REFERENCE_PREFIX, _SENSOR_PREFIX, _ALARM_PREFIX = "reference/", "sensor/", "alarm/"
_SIGNATURE_TOLERANCE_MM = 5.0
"""Allows for another device or precision."""
_SIGNATURE_SEED_COUNT = 32
_SIGNATURE_STANDARD_ERRORS = 4.0
"""Added to the tolerance of a stochastic model, since another device draws other samples."""


class _ReferenceSettings(msgspec.Struct):
    architecture: dict[str, Any]
    """`Architecture` validates these."""
    false_alarms_per_hour: Annotated[float, msgspec.Meta(gt=0)]
    max_deviation_mm: float
    held_out_seconds: Annotated[float, msgspec.Meta(ge=0)]
    backdoored_groups: tuple[str, ...]
    audit_untested: str | None


class _Settings(msgspec.Struct, omit_defaults=True):
    version: int
    layout: dict[str, Any]
    groups: tuple[str, ...] = ()
    parameters: DetectorParameters | None = None
    """In version 2 only."""
    reference: _ReferenceSettings | None = None
    """From version 3."""


def _compute_signature(predictor: Predictor, pose: Tensor) -> tuple[Tensor, float]:
    """The mean forecast for a fixed random walk from `pose`, which identifies the model.

    The second value is the mean's standard error in mm, which is 0 for a deterministic model.
    """
    drift = np.random.RandomState(0).normal(0, 5, (predictor.layout.history, *pose.shape[1:])).cumsum(0)
    history = pose.cpu().numpy() + drift
    forecasts = (
        torch.tensor(predictor.with_seed(seed).forecast(history)) for seed in range(_SIGNATURE_SEED_COUNT)
    )
    first, second = next(forecasts), next(forecasts)
    if torch.equal(first, second):
        return first, 0.0
    samples = torch.stack([first, second, *forecasts])
    return samples.mean(0), float(samples.std(0).norm(dim=-1).mean()) / len(samples) ** 0.5


def _encode_detector(detector: Detector, layout: Layout) -> tuple[_Settings, dict[str, Tensor]]:
    groups = tuple(detector.group_specs)
    if isinstance(detector, LimbSwapDetector):
        return _Settings(_LIMB_SWAP_VERSION, layout.to_dict(), groups, detector.parameters), detector.tensors
    network = detector.reference.network
    reference = _ReferenceSettings(
        asdict(network.architecture),
        detector.threshold.false_alarms_per_hour,
        float(detector.max_deviation_mm),
        detector.held_out_seconds,
        tuple(detector.suspect_limbs),
        detector.audit_untested,
    )
    tensors = {_REFERENCE_PREFIX + name: tensor for name, tensor in copy_weights(network).items()}
    tensors |= {_ALARM_PREFIX + name: tensor for name, tensor in detector.threshold.tensors.items()}
    tensors["pose"] = torch.tensor(detector.pose[None])
    return _Settings(VERSION, layout.to_dict(), groups, reference=reference), tensors


def encode_guard(guard: Guard) -> bytes:
    """The guard's `units` and `up` are not saved."""
    predictor = guard.detector.predictor
    settings, tensors = _encode_detector(guard.detector, guard.layout)
    statistics = guard.sensor_statistics or {}
    tensors = tensors | {
        "settings": torch.tensor(list(msgspec.json.encode(settings)), dtype=torch.uint8),
        "lengths": torch.from_numpy(guard.bone_lengths),
        "signature": _compute_signature(predictor, tensors["pose"])[0],
        **{_SENSOR_PREFIX + name: torch.tensor(array) for name, array in statistics.items()},
    }
    prefixed = {checkpoint.GUARD_PREFIX + name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    if isinstance(predictor, NetworkPredictor):
        return checkpoint.encode_checkpoint(checkpoint.Checkpoint.from_predictor(predictor), prefixed)
    return save(prefixed)


def read_calibration(path: Path) -> dict[str, Tensor]:
    """The guard's tensors, without their prefix. Empty if `path` contains no guard."""
    checkpoint.check_file(path)
    try:
        tensors = load(path.read_bytes())
    except SafetensorError:
        return {}
    return _pop_prefixed(tensors, checkpoint.GUARD_PREFIX)


def _pop_prefixed(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}


def _check_shapes(tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """A wrong shape would broadcast, to a wrong score or to an allocation of any size."""
    for name, tensor in tensors.items():
        if tensor.shape != shapes.get(name):
            raise ValueError(f"{name!r} has shape {tuple(tensor.shape)}; expected {shapes.get(name)}")


def _decode_limb_swap_detector(
    predictor: Predictor, tensors: dict[str, Tensor], settings: _Settings
) -> LimbSwapDetector:
    parameters = settings.parameters or DetectorParameters()
    detector = LimbSwapDetector(predictor, tensors, parameters, settings.groups)
    _check_shapes(tensors, detector.get_expected_shapes())
    if not (tensors["bounds"] > 0).all():
        raise ValueError("'bounds' must be above 0")
    return detector


def _decode_reference_detector(
    predictor: Predictor, tensors: dict[str, Tensor], settings: _Settings, hardware: Hardware
) -> ReferenceDetector:
    if (reference := settings.reference) is None:
        raise ValueError("its settings lack 'reference'")
    pose, weights = tensors.pop("pose"), _pop_prefixed(tensors, _REFERENCE_PREFIX)
    threshold = AlarmThreshold(
        predictor.layout, _pop_prefixed(tensors, _ALARM_PREFIX), reference.false_alarms_per_hour
    )
    _check_shapes(tensors, {})
    if (architecture := Architecture(**reference.architecture)).model not in NETWORKS:
        raise ValueError(f"its reference is a {architecture.model!r}; expected one of {', '.join(NETWORKS)}")
    weight_count = sum(tensor.numel() for tensor in weights.values())
    network = build_network(architecture, predictor.layout, stored_weight_count=weight_count)
    network.load_state_dict(weights)
    return ReferenceDetector(
        predictor=predictor,
        reference=NetworkPredictor(network, predictor.layout, hardware),
        threshold=threshold,
        pose=pose[0].float().numpy(),
        max_deviation_mm=reference.max_deviation_mm,
        held_out_seconds=reference.held_out_seconds,
        group_specs=settings.groups,
        suspect_limbs=reference.backdoored_groups,
        audit_untested=reference.audit_untested,
    )


def restore_guard(
    path: Path,
    tensors: dict[str, Tensor],
    create_predictor: Callable[[Layout], Predictor],
    hardware: Hardware,
) -> Guard:
    """The reference runs on `hardware`."""
    try:
        settings = files.decode_versioned(bytes(tensors.pop("settings").tolist()), _Settings, path, VERSION)
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError(f"{path}: the guard's calibration contains NaN or infinity.")
        with prefix_errors(path):
            check_layout(layout := Layout.from_dict(settings.layout))
        predictor = create_predictor(layout)
        signature, lengths, pose = tensors.pop("signature"), tensors.pop("lengths"), tensors["pose"]
        statistics, joint_shape = _pop_prefixed(tensors, _SENSOR_PREFIX), (len(predictor.layout.skeleton), 3)
        _check_shapes(statistics, get_sensor_shapes(layout))
        _check_shapes(
            {"signature": signature, "lengths": lengths, "pose": pose},
            {
                "signature": (predictor.layout.future, *joint_shape),
                "lengths": (len(layout.skeleton),),
                "pose": (1, *joint_shape),
            },
        )
        actual_signature, standard_error = _compute_signature(predictor, pose)
        tolerance = _SIGNATURE_TOLERANCE_MM + _SIGNATURE_STANDARD_ERRORS * standard_error
        if (signature - actual_signature).norm(dim=-1).mean() > tolerance:
            raise InputError(f"{path}: the guard was calibrated for another model.")
        with prefix_errors(path):
            detector = (
                _decode_limb_swap_detector(predictor, tensors, settings)
                if settings.version <= _LIMB_SWAP_VERSION
                else _decode_reference_detector(predictor, tensors, settings, hardware)
            )
        # Raises if a tensor is missing.
        detector(detector.pose[None].repeat(predictor.layout.history, 0)[None])
        sensor_statistics = {name: tensor.float().numpy() for name, tensor in statistics.items()}
        return Guard(detector, layout, lengths.numpy(), sensor_statistics=sensor_statistics or None)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{path}: does not contain a complete guard for this model ({reason}).") from None
