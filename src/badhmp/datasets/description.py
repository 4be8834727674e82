"""The result of `data_info`."""

from dataclasses import asdict
from typing import Any

from badhmp.datasets.dataset import Dataset
from badhmp.datasets.recordings.reader import RecordingCollection
from badhmp.datasets.recordings.segments import segment_recording
from badhmp.datasets.recordings.skeleton_template import build_skeleton_template
from badhmp.datasets.recordings.takes import build_load_report
from badhmp.motion import Skeleton


def _describe_groups(skeleton: Skeleton) -> dict[str, Any]:
    """Each limb's anchor and, if there are named groups, each one's joints."""
    limbs = {limb: skeleton.joint_names[anchor] for limb, anchor in skeleton.anchors.items()}
    groups = {
        name: [skeleton.joint_names[joint] for joint in joints] for name, joints in skeleton.groups.items()
    }
    return {"limbs": limbs} | ({"groups": groups} if groups else {})


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    layout, skeleton = dataset.layout, dataset.layout.skeleton
    return dataset.get_provenance() | {
        "frames": dataset.frame_count or layout.length,
        "fps": layout.fps,
        "joints": len(skeleton),
        "predicted_joints": len(skeleton.predicted_joints),
        "joint_names": list(skeleton.joint_names),
        **_describe_groups(skeleton),
        "history": layout.history,
        "future": layout.future,
        "takes": len(dataset.takes),
        "actions": list(dataset.actions),
        "train_windows": len(dataset.train),
        "test_windows": len(dataset.test) if dataset.has_split else 0,
        "convention": asdict(layout.convention),
        **dataset.describe_loading(),
    }


def describe_recordings(
    collection: RecordingCollection, dataset: Dataset | None, no_windows_reason: str | None = None
) -> dict[str, Any]:
    """`dataset` is the one built from `collection`, or None if there is no skeleton or no training window."""
    first = collection.recordings[0]
    if dataset:
        description = describe_dataset(dataset)
    else:
        report = build_load_report(collection, list(map(segment_recording, collection.recordings)))
        description = {"dataset": collection.path.name} | report.to_dict()
        if no_windows_reason:
            description |= {"train_windows": 0, "no_windows": no_windows_reason}
        description |= _describe_groups(first.skeleton) if first.mapping else {"limbs": {}}
    if collection.is_single_file or not dataset:
        file_properties = {
            "dataset": description["dataset"],
            "frames": sum(len(resolved.recording.positions) for resolved in collection.recordings),
            "fps": first.fps,
            "joints": len(first.named_points),
            "joint_names": list(first.named_points),
        }
        # These keys come first, and override those of the resampled dataset.
        description = file_properties | description | file_properties
    if not first.mapping:
        description["skeleton_file"] = build_skeleton_template(first.point_names)
    return description
