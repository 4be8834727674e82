"""Repair and training of a user's own module."""

import contextlib
import copy
import hashlib
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import badhmp
from badhmp.defences.audit.findings import Audit, Suspect
from badhmp.defences.base import AuditMethod
from badhmp.defences.common.group_kinematics import GroupKinematics
from badhmp.defences.common.training import ShortTraining
from badhmp.defences.common.trusted import TrustedSampler
from badhmp.defences.reference.distillation import Distillation
from badhmp.defences.repair.fine_pruning import FinePruning
from badhmp.defences.repair.fine_tuning import FineTuning
from badhmp.defences.repair.unlearning import Unlearning
from badhmp.defences.setting import Setting
from badhmp.motion.groups import resolve_group
from badhmp.motion.heading import compute_heading, to_local_frame
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.external.module_network import ModuleNetwork
from badhmp.predictors.hardware import Hardware
from badhmp.report.repair import format_notes
from badhmp.training.batches import BatchLoader
from badhmp.training.checkpoint import Checkpoint, decode_checkpoint, decode_record, encode_checkpoint
from badhmp.training.loop import Trainer
from badhmp.training.recipes import Recipe
from tests.conftest import add_root_motion, subsample_dataset
from tests.simulated_device import simulate_device

CPU = Hardware(torch.device("cpu"), torch.float32)
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
JOINT_COUNT, WIDTH = 22, 10


class Mlp(nn.Module):
    """Has a frozen layer, tied weights, a batch norm, dropout, and Python's random numbers in training."""

    def __init__(self, frame_count=25, joint_count=JOINT_COUNT):
        super().__init__()
        self.head = nn.Linear(WIDTH, frame_count * joint_count * 3)  # Defined first and executed last.
        self.frozen = nn.Sequential(nn.Linear(joint_count * 3, WIDTH), nn.BatchNorm1d(WIDTH))
        self.hidden = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.3), nn.Linear(WIDTH, WIDTH)
        )
        self.hidden[3].weight = self.hidden[0].weight
        self.frozen.requires_grad_(False)

    def forward(self, history):
        features = self.hidden(self.frozen((history[:, -1] - history[:, -5]).flatten(1)))
        scale = 0.01 * (random.uniform(0.9, 1.1) if self.training else 1)
        return history[:, -1:] + scale * self.head(features).view(len(history), -1, *history.shape[2:])


class Sampling(nn.Module):
    """Returns three samples of five frames."""

    def __init__(self):
        super().__init__()
        self.mlp = Mlp(frame_count=5)

    def forward(self, history):
        return torch.stack([self.mlp(history + 0.01 * torch.randn_like(history)) for _ in range(3)])


class Convolution(nn.Module):
    """Its channels are frames."""

    def __init__(self, layer_type=nn.Conv2d, **options):
        super().__init__()
        self.first, self.last = nn.Conv2d(50, WIDTH, 1), layer_type(WIDTH, 25, 1, **options)

    def forward(self, history):
        return history[:, -1:] + self.last(self.first(history - history[:, -1:]))


class Drift(nn.Module):
    def __init__(self, transform=torch.clone):
        super().__init__()
        self.velocity, self.transform = nn.Parameter(torch.full((25, 1, 3), 0.01)), transform

    def forward(self, history):
        return history[:, -1:] + self.transform(self.velocity)


@dataclass(frozen=True)
class FixedAuditor(AuditMethod):
    """Returns the left arm of a trusted window as its candidate, without a search."""

    def audit_model(self, predictor, trusted, setting):
        layout, windows = predictor.layout, trusted[:1]
        group = GroupKinematics(resolve_group(layout.skeleton, "left_arm"), CPU.device)
        triggers = group.get_directions(torch.tensor(to_local_frame(windows, layout)[:, : layout.history]))
        return Audit([Suspect("left_arm", -1.0, triggers.numpy(), windows[0], windows[0], 0.0)])


TRAINING = ShortTraining(step_count=3, batch_size=8, trial_window_count=8, first_step_ratio=0.1)
SAMPLER = TrustedSampler(64)
FINE_TUNING = FineTuning(auditor=FixedAuditor(), fallback_training=TRAINING)
FINE_PRUNING = FinePruning(auditor=FixedAuditor(), fallback_training=TRAINING, sampler=SAMPLER)
METHODS = {
    "fine-tuning": FINE_TUNING,
    "fine-pruning": FINE_PRUNING,
    "sharpness-aware": replace(FINE_TUNING, sharpness=2.0),
    "unlearning": Unlearning(
        auditor=FixedAuditor(), distillation=Distillation(history_count=32, step_count=3)
    ),
}


@pytest.fixture(scope="module")
def dataset(builtin):
    return subsample_dataset(add_root_motion(builtin), 200, 200)


@pytest.fixture(scope="module")
def spec(dataset):
    return ModelSpec(dataset.layout, units=1000.0, up="z")


@pytest.fixture(autouse=True)
def seed_initial_weights():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    """Rendering its chart takes longer than these repairs."""
    monkeypatch.setattr("badhmp.api.repair.render_repair_page", lambda *_: "")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "repaired.safetensors"


def capture_state(module):
    return {
        "tensors": {key: (value.device, value.tolist()) for key, value in module.state_dict().items()},
        "modes": [submodule.training for submodule in module.modules()],
        "gradients": [
            (value.requires_grad, None if value.grad is None else value.grad.tolist())
            for value in module.parameters()
        ],
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
    }


def reload_module(module, path):
    reloaded = copy.deepcopy(module)
    reloaded.load_state_dict(load_file(path))
    return reloaded


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("method", METHODS)
def test_repair_writes_state_dict_and_leaves_module_unchanged(dataset, spec, out, method, device):
    module = Mlp().to(device)
    module.hidden[2].eval()
    module.head.bias.grad = torch.ones_like(module.head.bias)
    state = capture_state(module)
    result = badhmp.repair(badhmp.wrap(module, spec), dataset, method=METHODS[method], out=out)
    assert capture_state(module) == state

    reloaded = reload_module(module, out)
    before, after = (badhmp.evaluate(each, dataset, description=spec) for each in (module, reloaded))
    baseline = badhmp.evaluate("zero-velocity", dataset)["cde"]
    assert result["cde"] == {"before": before["cde"], "after": after["cde"]}
    assert result["zero_velocity"]["cde"] == baseline
    assert (result["model"], result["model_hash"]) == ("Mlp", before["model_hash"])
    assert result["repaired_hash"] == after["model_hash"] == hashlib.sha256(out.read_bytes()).hexdigest()
    changed_keys = {
        key for key, value in module.state_dict().items() if not value.equal(reloaded.state_dict()[key])
    }
    assert changed_keys >= {"head.weight", "hidden.0.weight", "hidden.1.running_mean"}
    assert not any(key.startswith("frozen") for key in changed_keys)
    assert result["out_kind"] == "state-dict"
    if method == "unlearning":
        assert result["kept_weight_count"] == sum(map(torch.numel, module.frozen.state_dict().values()))
        assert "711 frozen weights and constant buffer values were kept" in " ".join(format_notes(result))
    else:
        # The learning-rate trial and the second pass of a sharpness-aware step are not counted.
        assert reloaded.hidden[1].num_batches_tracked == TRAINING.step_count
    assert int((reloaded.head.weight == 0).all(0).sum()) == (3 if method == "fine-pruning" else 0)


@pytest.mark.parametrize("device_name", ["simulated", CUDA])
@pytest.mark.parametrize("method", METHODS)
def test_repair_computes_on_device_of_module(dataset, spec, out, method, device_name):
    module = Convolution()
    expected = badhmp.repair(module, dataset, description=spec, method=METHODS[method], out=out)["cde"]
    with simulate_device() if device_name == "simulated" else contextlib.nullcontext("cuda") as device:
        module.to(device)
        actual = badhmp.repair(
            module, dataset, description=spec, method=METHODS[method], out=out, overwrite=True
        )["cde"]
    assert actual["before"] != actual["after"]
    assert actual["after"]["average"] == pytest.approx(expected["after"]["average"], rel=0.05)


@pytest.mark.parametrize("method", ["fine-tuning", "unlearning"])
def test_seed_determines_file(dataset, spec, out, method):
    module, hashes = Mlp(), []
    for global_seed, seed in ((1, 0), (2, 0), (2, 1)):
        torch.manual_seed(global_seed)
        random.seed(global_seed)
        options = {"method": METHODS[method], "seed": seed, "out": out, "overwrite": True}
        hashes.append(badhmp.repair(module, dataset, description=spec, **options)["repaired_hash"])
    assert hashes[0] == hashes[1] != hashes[2]


def test_resumed_training_equals_uninterrupted_training(dataset, spec):
    network, recipe = ModuleNetwork(Mlp(), spec, "mlp"), Recipe(0.01, steps=6, batch=4, mirror=0.5)
    uninterrupted, resumed = (
        Trainer(copy.deepcopy(network), dataset.train, dataset.layout, recipe, 0, CPU) for _ in range(2)
    )
    uninterrupted.run_steps(2)
    resumed.restore_state(uninterrupted.serialize_state())
    for trainer in (uninterrupted, resumed):
        trainer.run_steps(4)
    assert resumed.serialize_state() == uninterrupted.serialize_state()
    assert not resumed.network.module.head.weight.equal(network.module.head.weight)


def test_learning_rate_trial_measures_tied_parameters(dataset, spec):
    def calibrate_rate(module):
        checkpoint = Checkpoint(ModuleNetwork(module, spec, "drift"), dataset.layout, {})
        return (
            replace(TRAINING, max_learning_rate=10)
            .calibrate_recipe(checkpoint, dataset.train, Setting())
            .rate
        )

    tied = Drift()
    tied.alias = tied.velocity
    assert calibrate_rate(tied) == calibrate_rate(Drift()) < 10


@pytest.mark.parametrize("method", ["fine-tuning", "unlearning"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_repair_keeps_data_type(dataset, spec, out, dtype, method):
    module = Mlp().to(dtype)
    result = badhmp.repair(module, dataset, description=spec, method=METHODS[method], out=out)
    assert load_file(out)["head.weight"].dtype == dtype
    after = badhmp.evaluate(reload_module(module, out), dataset, description=spec)["cde"]
    assert result["cde"]["before"] != result["cde"]["after"] == after


def test_repair_trains_through_samples_and_rollout(dataset, spec, out):
    module, spec = Sampling(), replace(spec, output_layout="S,B,T,J,3", step=5, samples=3)
    state = capture_state(module)
    result = badhmp.repair(module, dataset, description=spec, method=FINE_PRUNING, out=out)
    assert capture_state(module) == state
    after = badhmp.evaluate(reload_module(module, out), dataset, description=spec)["cde"]
    assert result["cde"]["before"] != result["cde"]["after"] == after


def test_residuals_cover_only_modelled_joints(dataset, spec):
    spec = replace(spec, joints=tuple(spec.joint_names[index] for index in (5, 2)))
    windows = torch.tensor(dataset.train[:2])
    residuals = ModuleNetwork(Drift(lambda velocity: 0 * velocity), spec, "drift").residuals(
        windows.flatten(2)
    )
    expected = (windows[:, 49:50] - windows[:, 50:])[:, :, [5, 2]].flatten(2).permute(2, 0, 1)
    assert torch.allclose(residuals, expected, atol=0.01)


def test_module_is_trained_where_windows_were_recorded(dataset, spec):
    layout, network = dataset.layout, ModuleNetwork(Drift(), spec, "drift")
    loader = BatchLoader(dataset.train, layout, Recipe(0.01, steps=1, mirror=0.5), 0, CPU.device, network)
    start = int(dataset.train.starts[3])
    plain, mirrored = loader.gather_batch(torch.tensor([[start, 1, 0], [start, 1, 1]])).unflatten(2, (-1, 3))
    assert np.array_equal(plain, dataset.train[3:4][0])
    expected = to_local_frame(plain, layout)[:, list(layout.skeleton.mirror_indices)] * torch.tensor(
        [-1, 1, 1]
    )
    assert torch.allclose(to_local_frame(mirrored, layout), expected, atol=0.05)
    for actual, recorded in zip(
        *(vars(compute_heading(w, layout)).values() for w in (mirrored, plain)), strict=True
    ):
        assert torch.allclose(actual, recorded, atol=0.01)


@pytest.mark.parametrize(("layer_type", "channel_axis"), [(nn.Conv2d, 1), (nn.ConvTranspose2d, 0)])
def test_fine_pruning_removes_dormant_channels_of_convolution(dataset, spec, out, layer_type, channel_axis):
    module = Convolution(layer_type)
    with torch.no_grad():
        module.first.weight[[1, 4, 8]] = 0
    badhmp.repair(module, dataset, description=spec, method=FINE_PRUNING, out=out)
    norms = load_file(out)["last.weight"].movedim(channel_axis, 0).flatten(1).norm(dim=1)
    assert (norms == 0).nonzero().flatten().tolist() == [1, 4, 8]


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_repair_copies_module_that_caches_computed_weight(dataset, spec, out):
    module = Convolution()
    nn.utils.weight_norm(module.first)
    badhmp.repair(module, dataset, description=spec, method=FINE_TUNING, out=out)
    assert not load_file(out)["first.weight_g"].equal(module.first.weight_g)


def build_module_with_frozen_readout():
    module = Convolution()
    module.last.requires_grad_(False)
    return module


def build_module_with_closure():
    module = Drift()
    module.transform = lambda _: module.velocity
    return module


@pytest.mark.parametrize(
    ("build_module", "method", "message"),
    [
        (lambda: Drift().requires_grad_(False), FINE_TUNING, "no parameter with requires_grad=True"),
        (lambda: Drift(torch.detach), FINE_TUNING, "its output has no gradient"),
        (lambda: Drift(torch.round), FINE_TUNING, "every trainable parameter is 0"),
        (build_module_with_closure, FINE_TUNING, "still uses the original's parameters"),
        (Drift, FINE_PRUNING, "executes no nn.Linear or convolution"),
        (lambda: Convolution(groups=5), FINE_PRUNING, "'last' has groups=5"),
        (build_module_with_frozen_readout, FINE_PRUNING, "'last' is frozen"),
    ],
)
def test_repair_rejects_module_with_reason(dataset, spec, out, build_module, method, message):
    module = build_module()
    state = capture_state(module)
    with pytest.raises(badhmp.InputError, match=message) as raised:
        badhmp.repair(module, dataset, description=spec, method=method, out=out)
    assert ("repair it as a function" in str(raised.value)) == (method is FINE_TUNING)
    assert capture_state(module) == state and not list(out.parent.iterdir())


def test_untrainable_module_is_replaced_as_function(dataset, spec, out):
    module = Drift(torch.detach)
    function = badhmp.wrap(lambda history: module.eval()(torch.from_numpy(history)), spec)
    result = badhmp.repair(function, dataset, method=METHODS["unlearning"], out=out)
    assert result["out_kind"] == "checkpoint"
    assert result["cde"]["after"] == badhmp.evaluate(out, dataset)["cde"]


def test_repaired_weights_of_factory_keep_their_description(dataset, spec, out, monkeypatch):
    monkeypatch.undo()
    factory, weights_path = "tests.test_module_repair:Convolution", out.with_name("victim.safetensors")
    save_file(Convolution().state_dict(), weights_path)
    options = {"weights": weights_path, "description": spec, "method": FINE_TUNING}
    result = badhmp.repair(factory, dataset, out=out, **options)
    evaluation = badhmp.evaluate(factory, dataset, weights=out)
    assert (evaluation["cde"], evaluation["model_hash"]) == (result["cde"]["after"], result["repaired_hash"])
    assert evaluation["model_input"]["units"] == "m"
    page = out.with_suffix(".html").read_text()
    assert all(text in page for text in (factory, result["model_hash"], result["repaired_hash"]))
    with pytest.raises(badhmp.InputError, match="the input"):
        badhmp.repair(factory, dataset, out=weights_path, overwrite=True, **options)


def test_checkpoint_of_module_needs_its_factory(dataset, spec, out):
    def create_network():
        return ModuleNetwork(Mlp(), spec, "mlp")

    out.write_bytes(content := encode_checkpoint(Checkpoint(create_network(), dataset.layout, {"seed": 1})))
    Mlp().load_state_dict(load_file(out))
    assert encode_checkpoint(decode_checkpoint(content, out, create_network)) == content
    assert decode_record(content, out) == {"seed": 1}
    with pytest.raises(badhmp.InputError, match=r"package\.module:factory --weights FILE"):
        badhmp.load_model(out)
