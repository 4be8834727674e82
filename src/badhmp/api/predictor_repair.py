"""Prepares a model without trainable weights for its replacement by a built-in network."""

from dataclasses import replace

from badhmp.datasets import Windows
from badhmp.motion import Layout, Skeleton
from badhmp.motion.joint_names import get_limb_chain
from badhmp.predictors import Predictor
from badhmp.predictors.external.array import ArrayPredictor


def _select_joints(layout: Layout, modelled: set[int]) -> tuple[Skeleton, list[int]]:
    """The skeleton of the `modelled` joints, and its joints' indices in that of `layout`.

    Without root motion the root stays as a constant joint, since it is the origin of the coordinates.
    """
    skeleton, root = layout.skeleton, layout.skeleton.topological_order[0]
    joints = sorted(modelled if layout.has_root_motion else modelled | {root})
    new_indices = {joint: index for index, joint in enumerate(joints)}
    new_root = next(new_indices[joint] for joint in skeleton.topological_order if joint in new_indices)
    nearest_indices = {-1: new_root}
    for joint in skeleton.topological_order:
        nearest_indices[joint] = new_indices.get(joint, nearest_indices[skeleton.parents[joint]])
    parents = [nearest_indices[skeleton.parents[joint]] for joint in joints]
    parents[new_root] = -1
    subset = Skeleton(
        tuple(skeleton.joint_names[joint] for joint in joints),
        tuple(parents),
        # Joints are matched by their role in a limb, which a missing elbow or knee would shift.
        {
            limb: new_indices[anchor]
            for limb, anchor in skeleton.anchors.items()
            if modelled >= set(get_limb_chain(skeleton, limb))
        },
        tuple(new_indices[joint] for joint in joints if joint in skeleton.constant or joint not in modelled),
        {
            new_indices[joint]: new_indices[original]
            for joint, original in skeleton.copied.items()
            if modelled >= {joint, original}
        },
    )
    return subset, joints


def restrict_to_modelled_joints(predictor: Predictor, trusted: Windows) -> tuple[Predictor, Windows]:
    """Both arguments in a layout for which a built-in network reads only joints that the model takes.

    An export of that network can then take the same input as the model.
    """
    if not isinstance(predictor, ArrayPredictor):
        return predictor, trusted
    layout, spec = predictor.layout, predictor.spec
    modelled = set(map(layout.skeleton.joint_names.index, spec.joint_names))
    if modelled >= set(layout.skeleton.predicted_joints):
        return predictor, trusted
    skeleton, joints = _select_joints(layout, modelled)
    return (
        ArrayPredictor(predictor.function, replace(spec, layout=replace(layout, skeleton=skeleton))),
        replace(trusted, blocks=tuple(block.take(joints, axis=1) for block in trusted.blocks)),
    )
