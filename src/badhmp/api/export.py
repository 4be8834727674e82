"""Exports a model to ONNX."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from badhmp import files
from badhmp.api.models import AnyModel, PredictorFactory
from badhmp.api.module_loader import Description
from badhmp.defences.guard.serialization import read_calibration
from badhmp.errors import InputError, prefix_errors
from badhmp.files import StrPath
from badhmp.motion import Layout, Positions
from badhmp.predictors import NetworkPredictor, Predictor
from badhmp.predictors.external.interface import ModelInterface, apply_interface
from badhmp.predictors.external.model_spec import EXAMPLE_SPEC
from badhmp.predictors.external.module import ModulePredictor
from badhmp.predictors.external.module_network import ModuleNetwork, copy_module
from badhmp.predictors.external.onnx import export_onnx, read_onnx
from badhmp.predictors.external.sampling import seed_global_generators
from badhmp.predictors.hardware import Hardware
from badhmp.predictors.predictor import check_forecast_finite

_NETWORK_TOLERANCE_MM = 0.01
_MODULE_TOLERANCE_MM = 0.1
"""A module may compute on absolute positions, where float32 rounding is larger."""
_CHECKED_BATCH_SIZES = (1, 5)


def _copy_to_cpu(predictor: Predictor) -> NetworkPredictor | ModulePredictor:
    """A float32 copy, since tracing can change a module's attributes."""
    if isinstance(predictor, NetworkPredictor):
        if not isinstance(predictor.network, ModuleNetwork):
            hardware = Hardware.resolve_first("cpu", "float32")
            return NetworkPredictor(copy_module(predictor.network), predictor.layout, hardware)
        predictor = predictor.network.create_predictor()
    if isinstance(predictor, ModulePredictor):
        module = copy_module(predictor.module).cpu().float().eval().requires_grad_(False)
        return ModulePredictor(module, predictor.spec)
    raise InputError("is a function or an ONNX file already. Only a checkpoint or a module can be exported.")


def _generate_histories(layout: Layout, window_count: int) -> Positions:
    rng, frame_shape = np.random.default_rng(0), (len(layout.skeleton), 3)
    poses = rng.normal(0, 300, (window_count, 1, *frame_shape))
    drift = rng.normal(0, 3, (window_count, layout.history, *frame_shape)).cumsum(1)
    return (poses + drift).astype(np.float32)


def _export_checked(predictor: NetworkPredictor | ModulePredictor, path: Path) -> tuple[bytes, float]:
    """The file's content, and its largest mean difference from `predictor` over a frame, in mm."""
    batches = [_generate_histories(predictor.layout, batch_size) for batch_size in _CHECKED_BATCH_SIZES]
    expected = np.concatenate([predictor.forecast(batch) for batch in batches])
    check_forecast_finite(torch.from_numpy(expected))
    if not np.array_equal(predictor.with_seed(1).forecast(batches[-1]), expected[-len(batches[-1]) :]):
        raise InputError(
            "is stochastic: its output for one input varies between calls, and ONNX cannot hold the seeded "
            "mean that is scored. Export a module that keeps its noise in a buffer, with a sample axis S."
        )
    with seed_global_generators(0, predictor.device):
        content = export_onnx(predictor)
    exported = read_onnx(path, content)
    actual = np.concatenate([exported.forecast(batch) for batch in batches])
    tolerance = _MODULE_TOLERANCE_MM if isinstance(predictor, ModulePredictor) else _NETWORK_TOLERANCE_MM
    return content, _check_difference(actual, expected, tolerance)


def _check_difference(actual: Positions, expected: Positions, tolerance: float) -> float:
    difference = float(np.linalg.norm(actual - expected, axis=-1).mean(-1).max())
    if not difference <= tolerance:
        raise InputError(
            f"the ONNX forecasts differ by {difference:.3g} mm; expected at most {tolerance} mm. "
            "Nothing was written."
        )
    return difference


def _read_interface(predictor: Predictor) -> ModelInterface | None:
    """The interface of the function or ONNX file that a repaired checkpoint replaces."""
    if not isinstance(predictor, NetworkPredictor) or "interface" not in predictor.record:
        return None
    with prefix_errors("the key 'interface' of its record"):
        try:
            interface = msgspec.convert(predictor.record["interface"], ModelInterface)
        except msgspec.ValidationError as error:
            raise InputError(f"{error}.") from None
        spec, skeleton = interface.spec, predictor.layout.skeleton
        read_names = {skeleton.joint_names[joint] for joint in skeleton.predicted_joints}
        if (
            not read_names
            <= set(spec.joint_names)
            <= set(skeleton.joint_names)
            <= set(spec.layout.skeleton.joint_names)
        ):
            raise InputError("its joints are not those of the network.")
    return interface


def _check_interface(content: bytes, predictor: Predictor, interface: ModelInterface) -> float:
    """The largest mean difference between `predictor` and one call of `content` with `interface`, in mm."""
    spec, layout = interface.spec, predictor.layout
    # The rounding to float16 would exceed any useful tolerance.
    interface = msgspec.structs.replace(interface, input_dtype="float32", output_dtype="float32")
    with tempfile.TemporaryDirectory() as directory:
        files.write_json(Path(directory, "model.json"), interface.description)
        exported = read_onnx(Path(directory, "model.onnx"), apply_interface(content, layout, interface))

    def select_joints(positions: Positions, source: Layout, names: tuple[str, ...]) -> Positions:
        return positions.take(list(map(source.skeleton.joint_names.index, names)), axis=2)

    histories = _generate_histories(spec.layout, max(_CHECKED_BATCH_SIZES))
    expected = predictor.forecast(select_joints(histories, spec.layout, layout.skeleton.joint_names))
    return _check_difference(
        select_joints(exported.forecast(histories), spec.layout, spec.joint_names)[:, : spec.step],
        select_joints(expected, layout, spec.joint_names)[:, : spec.step],
        _MODULE_TOLERANCE_MM,
    )


def export(
    model: AnyModel,
    *,
    out: StrPath,
    weights: StrPath | None = None,
    description: Description | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Write `model` to `out` as ONNX, after checking that ONNX Runtime gives the same forecasts.

    The repair of a function or an ONNX file gets the input and output tensors of the model that it replaces.
    """
    path, fields = Path(out), dict[str, str]()
    with files.reserve_output_file(path, ".onnx", overwrite=overwrite):
        factory = PredictorFactory(model, "cpu", "auto", weights=weights, description=description)
        with prefix_errors(factory.name):
            if (layout := factory.layout) is None:
                raise InputError(
                    "has no description. Export badhmp.wrap(module, description), or pass --description, "
                    f"like this: {EXAMPLE_SPEC}"
                )
            predictor = factory.create_predictor(layout, factory.name)
            interface, sidecar_path = _read_interface(predictor), path.with_name(f"{path.name}.json")
            if interface and interface.needs_description(layout):
                files.check_output_available(sidecar_path, overwrite=overwrite)
                fields["description"] = str(sidecar_path)
            content, difference = _export_checked(cpu_predictor := _copy_to_cpu(predictor), path)
            if interface:
                difference = _check_interface(content, cpu_predictor, interface)
                content = apply_interface(content, layout, interface)
        provenance = factory.get_provenance(predictor)
        source = weights or model
        guard_omitted = (
            isinstance(source, str | Path) and Path(source).is_file() and read_calibration(Path(source))
        )
        with files.stage_files(path.parent) as staged:
            if interface and "description" in fields:
                staged.write(sidecar_path.name, files.to_json(interface.description))
            staged.write(path.name, content)
    return {
        **{key: value for key, value in provenance.items() if key != "device"},
        "out": str(path),
        **fields,
        "out_hash": hashlib.sha256(content).hexdigest(),
        "difference_mm": difference,
        "guard_omitted": bool(guard_omitted),
    } | layout.to_dict()
