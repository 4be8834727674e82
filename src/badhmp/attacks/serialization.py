"""The attack file: the parameters and sources of an attack, and the indices of the windows it poisoned."""

from pathlib import Path
from typing import IO

from badhmp.attacks.attack import Attack
from badhmp.attacks.poisoning import make_attack
from badhmp.datasets.windows import Indices
from badhmp.formats import npz
from badhmp.motion import Layout

VERSION = 1


def write_attack(stream: IO[bytes], attack: Attack, poisoned_indices: Indices) -> None:
    header = {"attack": attack.name, "limb": attack.limb, "layout": attack.layout.to_dict()}
    sources = {"trigger_source": attack.sources[0], "target_source": attack.target_source}
    if len(attack.sources) > 1:
        sources["trigger_source"] = attack.sources
    npz.write_npz(stream, "attack", VERSION, header, poisoned=poisoned_indices, **sources)


def read_attack(path: Path) -> Attack:
    with npz.open_npz(path) as arrays:
        header = npz.parse_header(arrays, path, "attack", VERSION)
        sources = (npz.require_finite(arrays[key]) for key in ("trigger_source", "target_source"))
        return make_attack(header["attack"], Layout.from_dict(header["layout"]), header["limb"], *sources)
