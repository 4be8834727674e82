import pytest
import torch

from badhmp.predictors import hardware


@pytest.mark.parametrize(
    ("hip_version", "capability", "expected"),
    [(None, (9, 0), True), (None, (8, 0), False), ("7.0", (9, 4), False), ("7.0", (9, 0), False)],
    ids=["H100", "A100", "MI300", "MI250"],
)
def test_triton_is_enabled_only_on_hopper(monkeypatch, hip_version, capability, expected):
    monkeypatch.delenv("BADHMP_TRITON", raising=False)
    monkeypatch.setattr(torch.version, "hip", hip_version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(hardware, "_can_start_triton", lambda: True)
    assert hardware.is_triton_enabled(torch.device("cuda:0")) == expected
