"""The optimized network against plain autograd, with every available kernel backend."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from badhmp.predictors import NETWORKS, Architecture
from badhmp.predictors.external.state_dict import convert_state_dict
from badhmp.predictors.graph.kernels import CompiledKernels, Kernels
from badhmp.predictors.graph.workspace import MASK_ALIGNMENT, MASK_OFFSET_COUNT
from benchmarks.plain import PLAIN

HAS_GPU = torch.cuda.is_available()
requires_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")


class ReplayedDropout(nn.Module):
    """Dropout for the plain network that applies the masks of the optimized network's last forward pass."""

    def __init__(self, graph):
        super().__init__()
        (self.workspace,) = graph._workspaces
        self.mask_offsets = iter((graph.dropout_state % MASK_OFFSET_COUNT * MASK_ALIGNMENT).tolist())

    def forward(self, x):
        if self.workspace.mask_buffer is None:
            return x
        mask = self.workspace.mask_buffer[next(self.mask_offsets) :][: x.numel()].view(self.workspace.shape)
        return x * mask.transpose(0, 1) * self.workspace.keep_scale


def compute_relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def measure_kernel_error(
    kernels, model, node_count, batch_size, width, dropout, dtype=torch.float32, device="cpu"
):
    """Maximum relative error, against float64, of the output, the running statistics and the gradients."""
    torch.manual_seed(0)
    architecture = Architecture(model, width, blocks=2, dropout=dropout, context=50 if model == "ltd" else 10)
    plain, optimized = (
        PLAIN[model](architecture, node_count, 50, 25),
        NETWORKS[model](architecture, node_count, 50, 25),
    )
    for norm in (module for module in plain.modules() if isinstance(module, nn.BatchNorm1d)):
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        nn.init.uniform_(norm.bias, -0.5, 0.5)
    optimized.load_state_dict(convert_state_dict(optimized, plain.state_dict()))
    plain, optimized = plain.to(device, torch.float64), optimized.to(device)
    optimized.graph.kernels, optimized.graph.hidden_dtype = kernels, dtype
    windows = (300 * torch.randn(node_count) + 20 * torch.randn(batch_size, 75, node_count).cumsum(1)).to(
        device
    )
    output_gradient = torch.randn(node_count, batch_size, optimized.sequence_length).to(device)

    actual = optimized.residuals(windows, optimized.recalled)
    (actual * output_gradient).sum().backward()
    replayed_dropout = ReplayedDropout(optimized.graph)
    for module in [module for module in plain.modules() if hasattr(module, "dropout")]:
        module.dropout = replayed_dropout
    expected = (plain(windows[:, :50].double()) - windows[:, -optimized.sequence_length :]).permute(2, 0, 1)
    (expected * output_gradient).sum().backward()

    state = plain.state_dict()
    gradients = convert_state_dict(
        optimized, state | {name: value.grad for name, value in plain.named_parameters()}
    )
    errors = {
        name: compute_relative_error(value.grad, gradients[name])
        for name, value in optimized.named_parameters()
    }
    for name in ("graph.mean", "graph.variance"):
        errors[name] = compute_relative_error(
            optimized.state_dict()[name], convert_state_dict(optimized, state)[name]
        )
    # Without the outer residual, which is exact and would mask the network's error.
    skip_residuals = optimized._build_reader(dtype)(windows[:, :50]) @ optimized.skip - windows[
        :, -optimized.sequence_length :
    ].permute(2, 0, 1)
    errors["output"] = compute_relative_error(
        (actual - skip_residuals).detach(), (expected - skip_residuals).detach()
    )
    assert all(error == error for error in errors.values()), errors
    if dtype == torch.bfloat16:
        # ReLU's gradient jumps where rounding moves a value across zero.
        errors = {
            name: error / 5 if name.startswith(("query", "key")) else error for name, error in errors.items()
        }
    return max(errors.values())


SHAPES = [("ltd", 18, 12, 16, 0.5), ("hri", 15, 7, 24, 0.3), ("ltd", 51, 33, 40, 0.0)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("dtype", "thread_count", "tolerance"),
    [(torch.float32, "1", 5e-4), (torch.float32, "2", 5e-4), (torch.bfloat16, "1", 5e-2)],
)
def test_eager_kernels_match_autograd(shape, dtype, thread_count, tolerance, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", thread_count)  # Selects NumPy's or PyTorch's BLAS.
    assert measure_kernel_error(Kernels(), *shape, dtype) < tolerance


@pytest.mark.parametrize("device", ["cpu", "cuda"] if HAS_GPU else ["cpu"])
def test_compiled_kernels_match_autograd(device):
    kernels = CompiledKernels()
    assert max(measure_kernel_error(kernels, *shape, device=device) for shape in SHAPES) < 5e-4
    assert kernels.name == "compiled"


def run_in_subprocess(code, **environment):
    prelude = "from tests.test_kernels import *\n"
    process = subprocess.run(
        [sys.executable, "-c", prelude + code], env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def test_compiled_kernels_fall_back_to_eager_without_a_compiler(tmp_path):
    code = "kernels = CompiledKernels(); print(measure_kernel_error(kernels, *SHAPES[0]), kernels.name)"
    error, name = run_in_subprocess(code, CXX=str(tmp_path / "none"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    assert float(error) < 5e-4
    assert name == "eager"


@requires_triton
def test_triton_kernels_match_autograd_in_the_interpreter():
    code = (
        "from badhmp.predictors.graph.triton_kernels import TritonKernels\n"
        "print(*(measure_kernel_error(TritonKernels(), *shape) for shape in SHAPES))"
    )
    errors = run_in_subprocess(code, TRITON_INTERPRET="1")
    assert len(errors) == len(SHAPES)
    assert max(map(float, errors)) < 5e-4


@requires_triton
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize(
    "shape",
    [
        *SHAPES,
        *[("ltd", 66, 256, 256, 0.5), ("hri", 75, 256, 256, 0.3), ("ltd", 156, 100, 200, 0.5)],
        *[("ltd", 75, 128, 64, 0.0), ("ltd", 126, 1000, 96, 0.5)],
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 5e-2)])
def test_triton_kernels_match_autograd_on_a_gpu(shape, dtype, tolerance):
    from badhmp.predictors.graph.triton_kernels import TritonKernels

    assert measure_kernel_error(TritonKernels(), *shape, dtype, "cuda") < tolerance


def measure_simlpe_kernel_error(block_count, length, batch_size, width, device="cpu"):
    """Maximum relative error of the Triton blocks' output and gradients, against float64 autograd."""
    from badhmp.predictors import simlpe, simlpe_triton

    torch.manual_seed(0)
    shapes = [
        (length, batch_size, width),
        (block_count, length, length),
        (block_count, width),
        (block_count, width),
    ]
    scales = [1, length**-0.5, 0.3, 0.1]
    tensors = [scale * torch.randn(shape, device=device) for shape, scale in zip(shapes, scales, strict=True)]
    output_gradient, results = torch.randn(shapes[0], device=device), []
    for module, dtype in ((simlpe_triton, torch.float32), (simlpe, torch.float64)):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in map(torch.clone, tensors)]
        out = module.mix_over_time(*leaves)
        results.append([out.detach(), *torch.autograd.grad((out * output_gradient).sum(), leaves)])
    return float(torch.tensor(list(map(compute_relative_error, *results))).max())


@requires_triton
def test_simlpe_kernels_match_autograd_in_the_interpreter():
    code = "print(measure_simlpe_kernel_error(3, 50, 2, 66), measure_simlpe_kernel_error(2, 9, 3, 16))"
    assert [float(error) < 1e-5 for error in run_in_subprocess(code, TRITON_INTERPRET="1")] == [True, True]


@requires_triton
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("shape", [(48, 50, 256, 66), (8, 64, 100, 128), (2, 9, 3, 18), (8, 25, 128, 75)])
def test_simlpe_kernels_match_autograd_on_a_gpu(shape):
    assert measure_simlpe_kernel_error(*shape, "cuda") < 1e-2


def test_dropout_masks_have_expected_fraction_and_are_uncorrelated():
    network = NETWORKS["ltd"](Architecture("ltd", 32, 2, dropout=0.3), 18, 50, 25)
    is_dropped = []
    for _ in range(2):
        network.residuals(100 * torch.randn(64, 75, 18)).sum().backward()
        is_dropped += [
            network.graph._workspaces[0].inputs[layer_index].flatten() == 0 for layer_index in (0, 1, 3)
        ]
    is_dropped = torch.stack(is_dropped).double()
    assert is_dropped.mean(1).tolist() == pytest.approx([0.3] * 6, abs=0.015)
    assert (torch.corrcoef(is_dropped) - torch.eye(6)).abs().max() < 0.03


def test_two_forward_passes_before_one_backward_use_separate_workspaces():
    network = NETWORKS["ltd"](Architecture("ltd", 16, 1, dropout=0.0), 9, 50, 25)
    batches = 100 * torch.randn(2, 8, 75, 9)
    for batch_size in batches:
        network.residuals(batch_size).square().mean().backward()
    expected_gradient = network.graph.weight.grad.clone()
    network.zero_grad()
    sum(network.residuals(batch_size).square().mean() for batch_size in batches).backward()
    torch.testing.assert_close(network.graph.weight.grad, expected_gradient)
