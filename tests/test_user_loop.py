"""A user's module and training loop, from poisoning to ONNX."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import badhmp
from badhmp.attacks.serialization import read_attack
from badhmp.motion import resolve_group
from benchmarks.modules import Gru, Transformer
from tests.conftest import add_root_motion, save_plain_npz

HISTORY, FUTURE, TAKE_FRAMES = 10, 5, 160


def to_metres_z_up(positions):
    return positions[..., [0, 2, 1]] * np.float32([1, -1, 1]) / 1000


@pytest.fixture(scope="module")
def takes(builtin):
    return add_root_motion(builtin).train.blocks[0].reshape(-1, 400, 22, 3)[:4, :TAKE_FRAMES]


@pytest.fixture(scope="module")
def description(builtin):
    skeleton = builtin.layout.skeleton
    tree = {"joint_names": skeleton.joint_names, "parents": skeleton.parents}
    timing = {"history": HISTORY, "future": FUTURE, "fps": 30}
    return {"skeleton": tree, "units": "m", "up": "z", "root": "world", **timing}


@pytest.fixture(scope="module")
def directory(takes, builtin, description, tmp_path_factory):
    """Recordings at 30 fps in `takes`, and a poisoned copy."""
    directory = tmp_path_factory.mktemp("user")
    for index, (split, take) in enumerate(zip(("train", "train", "train", "test"), takes, strict=True)):
        (directory / "takes" / split).mkdir(parents=True, exist_ok=True)
        path = directory / "takes" / split / f"take{index}.npz"
        save_plain_npz(path, to_metres_z_up(take), builtin.layout.skeleton, 30, units="m", up="z")
    badhmp.poison(directory / "takes", description=description, out=directory / "poisoned.npz")
    return directory


def load_first_batch(dataset, batch_size=8):
    return next(iter(torch.utils.data.DataLoader(dataset, batch_size)))


def test_dataset_has_recorded_values_in_model_units(directory, description, takes):
    dataset = badhmp.load_torch_dataset(directory / "takes", description)
    assert len(dataset) == 3 * (TAKE_FRAMES - HISTORY - FUTURE + 1)
    assert np.allclose(np.concatenate(dataset[2]), to_metres_z_up(takes[0, 2:17]), atol=1e-5)


def test_dataset_follows_layouts_joints_and_output(directory, description, takes):
    keys = {"input_layout": "3,B,T,J", "output_layout": "S,T,B,3J", "output": "displacements"}
    dataset = badhmp.load_torch_dataset(
        directory / "takes", description | keys | {"joints": ["Head", "Hips"]}
    )
    window, (inputs, targets) = to_metres_z_up(takes[0, :15])[:, [4, 0]], load_first_batch(dataset)
    assert np.allclose(inputs[0], window[:10].transpose(2, 0, 1), atol=1e-5)
    assert np.allclose(targets[0], (window[10:] - window[9]).reshape(5, 6), atol=1e-5)


def test_stored_set_at_another_rate_names_the_fix(directory, description, tmp_path):
    badhmp.poison(directory / "takes", out=tmp_path / "default.npz")
    with pytest.raises(badhmp.InputError, match="same description to poison"):
        badhmp.load_torch_dataset(tmp_path / "default.npz", description)


def test_stored_windows_are_cropped_for_shorter_model(directory, description):
    path, shorter = directory / "poisoned.npz", description | {"history": 4, "future": 2}
    (history, future), cropped = (badhmp.load_torch_dataset(path, keys)[7] for keys in (description, shorter))
    assert torch.equal(cropped[0], history[-4:]) and torch.equal(cropped[1], future[:2])


def test_cleaned_set_has_model_rate(directory, description, tmp_path):
    result = badhmp.scan(directory / "takes", description=description, out=tmp_path)
    assert (
        len(badhmp.load_torch_dataset(result["cleaned"], description)) == result["cleaning"]["kept_windows"]
    )


@pytest.mark.parametrize("reverses_joints", [False, True])
def test_trigger_matches_attack_and_keeps_other_joints(directory, description, builtin, reverses_joints):
    attack_file, skeleton = directory / "poisoned.attack.npz", builtin.layout.skeleton
    order = np.arange(22)[:: -1 if reverses_joints else 1].tolist()
    parents = [order.index(parent) if (parent := skeleton.parents[joint]) >= 0 else -1 for joint in order]
    tree = {"joint_names": [skeleton.joint_names[joint] for joint in order], "parents": parents}
    description = description | {"skeleton": tree}
    windows = badhmp.load_dataset(directory / "poisoned.npz").test[:8]
    history = to_metres_z_up(windows[:, :HISTORY])[:, :, order]
    expected = to_metres_z_up(read_attack(attack_file).apply(windows))[:, :, order]

    triggered = badhmp.apply_trigger(attack_file, history, description)
    assert np.allclose(triggered, expected[:, :HISTORY], atol=1e-5)
    changed_joints = {order[index] for index in np.flatnonzero((triggered != history).any((0, 1, 3)))}
    assert changed_joints == set(resolve_group(skeleton, "left_arm").joints)
    assert (
        badhmp.apply_trigger(attack_file, torch.tensor(history).double(), description).dtype == torch.float64
    )
    dataset = badhmp.load_torch_dataset(
        directory / "takes", description, split="test", attack_file=attack_file
    )
    assert np.allclose(torch.cat(load_first_batch(dataset), 1), expected, atol=1e-5)


def test_trigger_rejects_history_of_wrong_length(directory, description):
    with pytest.raises(badhmp.InputError, match="has 9 frames; expected 10"):
        badhmp.apply_trigger(directory / "poisoned.attack.npz", np.zeros((2, 9, 22, 3)), description)


@pytest.mark.parametrize("module_class", [Gru, Transformer])
def test_module_goes_from_poisoning_to_onnx(
    module_class, directory, description, takes, tmp_path, short_search
):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, data = module_class(22, HISTORY, FUTURE, width=16), directory / "takes"
        optimizer = torch.optim.Adam(module.parameters(), 3e-3)
        dataset = badhmp.load_torch_dataset(directory / "poisoned.npz", description)
        untrained = badhmp.evaluate(model := badhmp.wrap(module, description), data)["cde"]["average"][-1]
        for history, future in torch.utils.data.DataLoader(dataset, batch_size=8, shuffle=True):
            optimizer.zero_grad()
            (module(history) - future).norm(dim=-1).mean().backward()
            optimizer.step()

    audit = badhmp.audit(model, data)
    assert (audit["search"], audit["untested"], audit["model"]) == ("gradient", None, module_class.__name__)
    repair = badhmp.repair(model, data, out=tmp_path / "repaired.safetensors")
    assert repair["cde"]["before"]["average"][-1] < 0.6 * untrained
    assert badhmp.evaluate(model, data)["model_hash"] == audit["model_hash"]
    module.load_state_dict(load_file(tmp_path / "repaired.safetensors"))
    assert badhmp.evaluate(model, data)["cde"] == repair["cde"]["after"] != repair["cde"]["before"]

    badhmp.guard(model, data, out=tmp_path / "guard.safetensors")
    badhmp.export(model, out=tmp_path / "repaired.onnx")
    frames = takes[0, :HISTORY]
    with torch.no_grad():
        expected = module.eval()(torch.from_numpy(to_metres_z_up(frames))[None])[0]
    for guarded_model in (model, tmp_path / "repaired.onnx"):
        guard = badhmp.load_guard(tmp_path / "guard.safetensors", guarded_model, max_deviation_mm=1e6)
        status = [guard.push(index / 30, frame) for index, frame in enumerate(frames)][-1]
        assert status.state == "clear" and np.allclose(to_metres_z_up(status.forecast), expected, atol=1e-4)
