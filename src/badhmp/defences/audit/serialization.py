"""An `Audit` as safetensors bytes, which pass from one job to the next. They contain trusted motion."""

import json

import numpy as np
from safetensors.numpy import load, save

from badhmp.defences.audit.findings import Audit, Suspect

_ARRAY_FIELDS = ("triggers", "window", "untriggered")


def encode_audit(audit: Audit) -> bytes:
    suspects = [
        {"limb": suspect.limb, "score": float(suspect.score), "influence_mm": float(suspect.influence_mm)}
        for suspect in audit.suspects
    ]
    header = json.dumps(vars(audit) | {"suspects": suspects, "threshold": float(audit.threshold)}).encode()
    arrays = {
        f"{index}/{name}": np.ascontiguousarray(getattr(suspect, name))
        for index, suspect in enumerate(audit.suspects)
        for name in _ARRAY_FIELDS
    }
    return save(arrays | {"header": np.frombuffer(header, np.uint8)})


def decode_audit(content: bytes) -> Audit:
    arrays = load(content)
    header = json.loads(arrays["header"].tobytes())
    suspects = [
        Suspect(**fields | {name: arrays[f"{index}/{name}"] for name in _ARRAY_FIELDS})
        for index, fields in enumerate(header.pop("suspects"))
    ]
    return Audit(suspects, **header)
