import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from badhmp import InputError, Skeleton
from badhmp.motion import metrics, resolve_group
from badhmp.motion.bones import compute_bone_lengths, compute_bone_vectors, scale_motion
from badhmp.motion.inference import compute_quantile
from badhmp.motion.kinematics import compute_forward_kinematics

CHAIN = Skeleton(("a", "b", "c"), (-1, 0, 1))


@st.composite
def generate_skeleton_and_rng(draw):
    """Returns a skeleton with its joints in random order, and a seeded NumPy generator."""
    joint_count = draw(st.integers(2, 12))
    permutation = draw(st.permutations(range(joint_count)))
    parents = [-1] * joint_count
    for joint in range(1, joint_count):
        parents[permutation[joint]] = permutation[draw(st.integers(0, joint - 1))]
    return Skeleton(tuple(map(str, range(joint_count))), tuple(parents)), np.random.default_rng(
        draw(st.integers(0, 99))
    )


@given(generate_skeleton_and_rng())
def test_kinematics_match_scipy(skeleton_and_rng):
    skeleton, rng = skeleton_and_rng
    offsets, angles = rng.normal(0, 100, (len(skeleton), 3)), rng.normal(0, 1, (len(skeleton), 3))
    root, *descendants = skeleton.topological_order
    expected, orientations = offsets.copy(), {root: np.eye(3)}
    for joint in descendants:
        parent = skeleton.parents[joint]
        expected[joint] = offsets[joint] @ orientations[parent] + expected[parent]
        orientations[joint] = Rotation.from_rotvec(angles[joint]).as_matrix() @ orientations[parent]
    assert compute_forward_kinematics(skeleton, offsets, angles[None])[0] == pytest.approx(expected, abs=0.01)


@given(generate_skeleton_and_rng())
def test_scale_combines_source_directions_with_host_lengths(skeleton_and_rng):
    skeleton, rng = skeleton_and_rng
    source, host = rng.normal(0, 200, (2, 4, len(skeleton), 3)).astype(np.float32)
    lengths, root = compute_bone_lengths(host[0], skeleton), skeleton.topological_order[0]
    scaled = scale_motion(source, lengths, skeleton)
    ratio = lengths / np.maximum(compute_bone_lengths(source, skeleton), 1e-6)
    assert compute_bone_vectors(scaled, skeleton) == pytest.approx(
        compute_bone_vectors(source, skeleton) * ratio[..., None], abs=0.01
    )
    assert scaled[:, root] == pytest.approx(source[:, root])


def test_scale_preserves_a_zero_length_bone():
    source = np.float32([[[0, 0, 0], [0, 0, 0], [0, 2, 0]]])
    assert scale_motion(source, np.float32([0, 5, 7]), CHAIN).tolist() == [[[0, 0, 0], [0, 0, 0], [0, 7, 0]]]


def test_metrics_match_known_values_for_a_cubic_trajectory():
    positions = np.zeros((5, 3, 3), np.float32)
    positions[:, 2, 0] = np.arange(5) ** 3
    assert metrics.compute_mpjpe(positions, 0 * positions) * 3 == pytest.approx([0, 1, 8, 27, 64])
    assert metrics.compute_acceleration(positions).tolist() == [2, 4, 6]
    assert metrics.compute_jerk(positions).tolist() == [2, 2]
    assert metrics.compute_bone_length_change(positions, CHAIN).tolist() == [0.5, 3.5, 9.5, 18.5]
    assert metrics.compute_max_stretch(positions, CHAIN) == 64


@pytest.mark.parametrize("parents", [(-1, -1, 0), (1, 2, 0), (-1, 2, 1), (-1, 0, 7), (-1, 0)])
def test_parents_must_form_one_tree(parents):
    with pytest.raises(InputError, match="parents"):
        Skeleton(CHAIN.joint_names, parents)


def test_mirroring_swaps_left_and_right(builtin, synthetic_benchmarks):
    for dataset in (builtin, *synthetic_benchmarks.values()):
        skeleton = dataset.layout.skeleton
        for kind in ("arm", "leg"):
            left, right = (resolve_group(skeleton, f"{side}_{kind}").joints for side in ("left", "right"))
            assert tuple(skeleton.mirror_indices[joint] for joint in left) == right


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=1), st.floats(0, 1))
def test_quantile_matches_numpy_and_ignores_non_finite_values(values, quantile):
    actual = compute_quantile(np.float32([np.nan, *values, -np.inf]), quantile)
    assert actual == pytest.approx(np.quantile(values, quantile), abs=1e-6)
