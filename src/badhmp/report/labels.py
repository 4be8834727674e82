"""Joint group specifications as noun phrases. The user's joint and group names stay unchanged."""

from collections.abc import Iterable

from badhmp.motion import LIMBS


def format_limb_label(spec: str | None) -> str:
    """A phrase that can follow "the", for any specification that `resolve_group` accepts."""
    if not spec:
        return "unknown limb"
    if spec in LIMBS:
        return spec.replace("_", " ")
    match spec.partition(":"):
        case "subtree", ":", anchor_name:
            return f"joints below {anchor_name.strip()}"
        case "joints", ":", joint_list:
            joint_names = [name.strip() for name in joint_list.split(",")]
            return f"{'joints' if len(joint_names) > 1 else 'joint'} {', '.join(joint_names)}"
    return f"joint group {spec}"


def join_limb_labels(specs: Iterable[str]) -> str:
    """The labels of the distinct `specs`, as one phrase that can follow "the"."""
    return " and the ".join(dict.fromkeys(map(format_limb_label, specs)))


def get_group_noun(specs: Iterable[str | None]) -> str:
    """The narrowest noun that applies to all of `specs`."""
    return "limb" if all(spec in LIMBS for spec in specs if spec) else "joint group"
