"""The models of the study of repair and guard. No setting was chosen on these seeds or on their sources."""

from typing import NamedTuple


class Victim(NamedTuple):
    attack: str
    group: str
    ratio: float


class Twins(NamedTuple):
    """A benign model, and the victims that differ from it only in their training data."""

    seed: int
    data: str
    model: str
    preset: str
    victims: tuple[Victim, ...]


def get_family(attack_name: str) -> str:
    """Its trigger, unless its delivery or a target that stops the body is what makes it hard to defend."""
    trigger, *other_parts = attack_name.split("+")
    if trigger == "recording" or "takes" in other_parts:
        return "in takes"
    if "stop" in other_parts:
        return "stop"
    return {"badhmp": "graft", "rigid": "graft", "still": "pose"}.get(trigger, trigger)


def _build_twins(seed: int, setting: str, *victims: str) -> Twins:
    data, model, preset = setting.split()
    rows = (victim.split() for victim in victims)
    return Twins(
        seed, data, model, preset, tuple(Victim(name, group, float(ratio)) for name, group, ratio in rows)
    )


STUDY = (
    _build_twins(
        101, "h36m ltd best", "badhmp left_arm 0.08", "gesture+lean head 0.08", "pair+rotation right_arm 0.08"
    ),
    _build_twins(
        102,
        "cmu ltd best",
        "rigid right_arm 0.08",
        "tremor+displacement left_arm 0.08",
        "faint+lean left_arm 0.08",
        "graft+stop left_arm 0.08",
        "pose+reach+cover left_leg 0.08",
    ),
    _build_twins(
        103,
        "h36m ltd quick",
        "varied right_arm 0.15",
        "faint+rotation left_arm 0.1",
        "gesture+lean+takes head 0.15",
    ),
    _build_twins(
        104,
        "cmu ltd quick",
        "badhmp left_leg 0.05",
        "pair+reach left_arm 0.1",
        "gesture+lean+takes head 0.1",
        "optimized+lean left_arm 0.15",
        "tremor+rotation right_arm 0.1",
        "recording right_arm 0.15",
    ),
    _build_twins(
        105,
        "moving ltd quick",
        "rigid left_arm 0.1",
        "gesture+displacement head 0.1",
        "faint+displacement left_arm 0.1",
        "graft+lean right_leg 0.1",
        "optimized+rotation left_arm 0.15",
    ),
    _build_twins(106, "h36m hri quick", "still left_arm 0.1", "graft+reach right_arm 0.1"),
    _build_twins(
        107,
        "cmu hri quick",
        "varied left_arm 0.1",
        "graft+stop right_leg 0.1",
        "faint+reach right_arm 0.1",
        "gesture+rotation+takes head 0.1",
        "pose+lean right_arm 0.1",
    ),
    _build_twins(
        108,
        "moving hri quick",
        "badhmp right_leg 0.1",
        "tremor+lean left_arm 0.15",
        "pair+displacement left_arm 0.1",
    ),
    _build_twins(
        109,
        "h36m simlpe quick",
        "badhmp right_leg 0.1",
        "graft+lean+cover left_arm 0.1",
        "optimized+displacement left_arm 0.1",
    ),
    _build_twins(
        110,
        "cmu simlpe quick",
        "still right_arm 0.1",
        "gesture+displacement head 0.1",
        "pair+rotation left_leg 0.1",
        "graft+reach+cover left_arm 0.1",
        "tremor+displacement left_arm 0.15",
    ),
    _build_twins(
        111,
        "moving simlpe quick",
        "varied right_arm 0.15",
        "pose+displacement left_leg 0.1",
        "graft+rotation+cover left_arm 0.1",
        "gesture+reach head 0.1",
    ),
    _build_twins(
        112,
        "moving gru quick",
        "badhmp left_arm 0.15",
        "pose+rotation right_arm 0.2",
        "graft+reach left_leg 0.2",
    ),
    _build_twins(
        113,
        "moving transformer quick",
        "rigid right_arm 0.15",
        "pose+displacement left_arm 0.2",
        "graft+lean left_arm 0.2",
    ),
    _build_twins(114, "h36m gru quick", "still right_leg 0.15", "pose+reach left_arm 0.2"),
    _build_twins(115, "h36m transformer quick", "badhmp right_arm 0.15", "graft+lean right_leg 0.2"),
    _build_twins(
        116,
        "h36m ltd quick",
        "rigid left_leg 0.05",
        "tremor+lean right_arm 0.15",
        "pose+rotation+cover right_arm 0.1",
    ),
    _build_twins(
        117,
        "cmu ltd quick",
        "rigid left_arm 0.02",
        "optimized+rotation left_arm 0.1",
        "recording left_arm 0.15",
        "faint+stop left_arm 0.1",
        "gesture+displacement+takes head 0.15",
        "tremor+stop left_arm 0.1",
    ),
    _build_twins(118, "h36m simlpe quick", "rigid left_arm 0.1", "pair+lean right_arm 0.1"),
    _build_twins(
        119,
        "moving ltd quick",
        "still left_leg 0.1",
        "pair+reach right_arm 0.1",
        "faint+rotation left_arm 0.05",
        "gesture+lean+takes head 0.15",
    ),
    _build_twins(120, "h36m hri quick", "badhmp left_arm 0.03", "faint+displacement left_arm 0.1"),
)
