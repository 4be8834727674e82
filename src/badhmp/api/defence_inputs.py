"""The inputs of a defence: its setting, the model, and the trusted windows in the model's layout."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from badhmp import progress
from badhmp.api.model_provenance import get_base_predictor
from badhmp.api.models import AnyModel, PredictorFactory
from badhmp.api.module_loader import Description
from badhmp.api.trusted_motion import TrustedMotion, read_training_hash, retarget_windows
from badhmp.datasets import Dataset, LoadOptions, Windows
from badhmp.defences.setting import Setting
from badhmp.experiments.job_spec import RECORD_VERSION, get_versions
from badhmp.files import StrPath
from badhmp.motion.groups import resolve_groups
from badhmp.predictors import Predictor
from badhmp.predictors.hardware import Hardware
from badhmp.predictors.retarget import RetargetedPredictor
from badhmp.seeds import check_seed

Groups = str | Iterable[str] | None
"""Specifications of joint groups to examine in addition to the limbs."""


@contextmanager
def create_setting(
    seed: int,
    hardware: Hardware,
    show_progress: bool,
    groups: Groups = None,
    max_seconds: float = float("inf"),
) -> Iterator[Setting]:
    check_seed(seed)
    specs = (groups,) if isinstance(groups, str) else tuple(groups or ())
    with progress.track_progress(1, show=show_progress) as report_progress:
        yield Setting(seed, hardware, report_progress, time.monotonic() + max_seconds, specs)


def build_provenance(dataset: Dataset, setting: Setting) -> dict[str, Any]:
    """The keys that identify the data, seed, device and versions of a result."""
    return {
        "version": RECORD_VERSION,
        **dataset.get_provenance(),
        "seed": setting.seed,
        "device": setting.hardware.describe(),
        "versions": get_versions(),
    }


@dataclass(frozen=True, eq=False)
class DefenceInputs:
    name: str
    data_predictor: Predictor
    """The model, retargeted if necessary to the layout of `dataset`."""
    dataset: Dataset
    model_provenance: Mapping[str, Any]
    """The result of `PredictorFactory.get_provenance`."""
    training_hash: str | None = None
    """The `data_hash` of the model's training data, if it is recorded."""

    @classmethod
    def load(
        cls,
        model: AnyModel,
        data: StrPath | Dataset | None,
        options: LoadOptions,
        device: str,
        precision: str,
        show_progress: bool,
        *,
        weights: StrPath | None = None,
        description: Description | None = None,
    ) -> Self:
        factory = PredictorFactory(model, device, precision, weights=weights, description=description)
        predictor, dataset = factory.load_with_dataset(data, options, progress=show_progress)
        name = Path(model).name if isinstance(model, str | Path) else factory.name
        provenance = factory.get_provenance(predictor) | {"model": name}
        return cls(
            name, predictor, dataset, provenance, read_training_hash(get_base_predictor(predictor), weights)
        )

    @property
    def predictor(self) -> Predictor:
        """The model in its own layout."""
        return get_base_predictor(self.data_predictor)

    def resolve_setting(self, setting: Setting) -> Setting:
        """Validates `setting.groups` against the model's skeleton.

        A group name that only the data defines is replaced by the equivalent `joints:` specification.
        """
        model_skeleton, data_skeleton = self.predictor.layout.skeleton, self.dataset.layout.skeleton
        data_specs = {
            name: "joints:" + ",".join(data_skeleton.joint_names[joint] for joint in joints)
            for name, joints in data_skeleton.groups.items()
            if name not in model_skeleton.groups
        }
        specs = tuple(data_specs.get(spec, spec) for spec in setting.groups)
        resolve_groups(model_skeleton, specs)
        return replace(setting, groups=specs)

    @cached_property
    def trusted_motion(self) -> TrustedMotion:
        return TrustedMotion.from_dataset(self.dataset, self.training_hash)

    def get_trusted_windows(self, setting: Setting) -> Windows:
        """The windows of `trusted_motion`, in the model's layout. A defence never receives the test split."""
        if not isinstance(self.data_predictor, RetargetedPredictor):
            return self.trusted_motion.windows
        return retarget_windows(self.trusted_motion.windows, self.data_predictor, setting.report)

    def get_provenance(self, setting: Setting) -> dict[str, Any]:
        return {
            **build_provenance(self.dataset, setting),
            **self.model_provenance,
            **self.trusted_motion.summarize(),
        }
