"""Quantised products, routing and the residual streams."""

import math

import pytest
import torch

from hisparse.kernels.attention.rope import Norm
from hisparse.kernels.backend import TORCH, TRITON
from hisparse.kernels.body.matmul import grouped_torch, grouped_triton
from hisparse.kernels.body.matrices import Matrices
from hisparse.kernels.body.route import Router
from hisparse.kernels.body.streams import Mixer, as_terms
from tests.models.nvfp4 import dequantise_nvfp4, random_nvfp4
from tests.oracle import dequantise

every_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
both_products = pytest.mark.parametrize("kernels", [TRITON, TORCH], ids=["triton", "blas"])


def random_matrices(encoding, count, rows, columns, dtype, device, block=(128, 128)):
    """Stacked weights, and their exact values."""
    if encoding == "dense":
        values = torch.randn(count, rows, columns).to(dtype)
        return Matrices(values.to(device)), values.double()
    if encoding == "nvfp4":
        stored = random_nvfp4(count, rows, columns)
        exact = torch.stack([dequantise_nvfp4(*parts) for parts in zip(*stored, strict=True)])
        return Matrices.nvfp4(*(part.to(device) for part in stored)), exact
    if encoding == "mxfp4":
        values, block = torch.randint(256, (count, rows, columns // 2), dtype=torch.uint8), (1, 32)
        scales = torch.randint(120, 130, (count, rows, columns // 32), dtype=torch.uint8)
    else:
        values = torch.randn(count, rows, columns).to(torch.float8_e4m3fn)
        scales = 2.0 ** torch.randint(-4, 4, (count, -(-rows // block[0]), -(-columns // block[1])))
    exact = torch.stack([dequantise(*pair, block) for pair in zip(values, scales, strict=True)])
    if encoding == "mxfp4":
        return Matrices.mxfp4(values.to(device), scales.to(device)), exact.double()
    return Matrices(values.to(device), scales.to(device), block), exact.double()


def assert_near(found, exact, dtype):
    assert found.dtype == dtype and found.shape == exact.shape
    errors = (found.cpu().double() - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.max() < (1e-6 if dtype == torch.float32 else 4e-3)


@both_products
@every_type
@pytest.mark.parametrize(
    ("encoding", "tokens", "rows", "columns", "groups", "block"),
    [
        ("fp8", 3, 576, 200, 1, (128, 128)),
        ("fp8", 70, 144, 160, 3, (128, 128)),
        ("fp8", 260, 40, 96, 2, (32, 32)),
        ("fp8", 2, 40, 2048, 1, (128, 128)),
        ("mxfp4", 5, 70, 160, 1, None),
        ("mxfp4", 2, 20, 1024, 2, None),
        ("nvfp4", 70, 70, 144, 1, None),
        ("nvfp4", 2, 20, 1024, 2, None),
    ],
)
def test_a_quantised_product_is_that_of_the_exact_weights(
    triton_device, kernels, dtype, encoding, tokens, rows, columns, groups, block
):
    weight, exact = random_matrices(encoding, 1, rows, columns, dtype, triton_device, block)
    x = torch.randn(tokens, groups * columns).to(dtype)
    expected = x.double() @ torch.block_diag(*exact[0].chunk(groups)).T
    assert_near(kernels.linear(x.to(triton_device), weight, groups), expected, dtype)


@pytest.mark.long_except("-1-False", "45-True-mxfp4", "45-False-fp8")
@both_products
@every_type
@pytest.mark.parametrize("encoding", ["mxfp4", "nvfp4", "fp8", "dense"])
@pytest.mark.parametrize(("tokens", "per_pair"), [(1, False), (45, False), (45, True)])
def test_each_pair_meets_its_own_expert(triton_device, kernels, dtype, encoding, tokens, per_pair):
    weights, exact = random_matrices(encoding, 7, 136, 160, dtype, triton_device)
    experts = torch.multinomial(torch.tensor([1.0, 0, 30, 1, 1, 1, 1]).expand(tokens, -1), 3).int()
    x = torch.randn(tokens * (3 if per_pair else 1), 160).to(dtype)
    inputs = x if per_pair else x.repeat_interleave(3, 0)
    expected = torch.stack(
        [exact[e] @ row.double() for e, row in zip(experts.flatten(), inputs, strict=True)]
    )
    grouped = grouped_triton if kernels is TRITON else grouped_torch
    dispatch = kernels.dispatch(experts.to(triton_device), 7)
    assert_near(grouped(x.to(triton_device), weights, dispatch), expected, dtype)


@every_type
@pytest.mark.parametrize("scale", [127 - 50, 127 + 64])
def test_mxfp4_is_exact_at_the_ends_of_its_scales(triton_device, dtype, scale):
    values = torch.arange(256, dtype=torch.uint8).repeat(4).view(1, 16, 64)
    scales = torch.full((1, 16, 4), scale, dtype=torch.uint8)
    weight = Matrices.mxfp4(values.to(triton_device), scales.to(triton_device))
    found = TRITON.linear(torch.eye(128, dtype=dtype, device=triton_device), weight)
    assert torch.equal(found.T.cpu().float(), dequantise(values[0], scales[0], (1, 32)).float())


@every_type
def test_nvfp4_is_exact_for_every_code_at_every_scale(triton_device, dtype):
    codes = torch.arange(16, dtype=torch.uint8)
    values = (codes | codes.flip(0) << 4).repeat(1, 127, 1)
    scales = torch.arange(127, dtype=torch.uint8).view(1, -1, 1).repeat(1, 1, 2).view(torch.float8_e4m3fn)
    weight = Matrices.nvfp4(*(part.to(triton_device) for part in (values, scales, torch.tensor([0.25]))))
    for kernels in (TRITON, TORCH):
        found = kernels.linear(torch.eye(32, dtype=dtype, device=triton_device), weight)
        assert torch.equal(found.T.cpu().double(), dequantise_nvfp4(values[0], scales[0], 0.25))


@pytest.mark.parametrize(("tokens", "count"), [(1, 1), (900, 9)])
def test_dispatch_lists_each_experts_pairs_in_order(backend, tokens, count):
    device, kernels = backend
    experts = torch.randint(max(count - 1, 1), (tokens, 3), dtype=torch.int32)
    pairs, starts = (part.tolist() for part in kernels.dispatch(experts.to(device), count))
    flat = experts.flatten().tolist()
    assert [pairs[starts[e] : starts[e + 1]] for e in range(count)] == [
        [pair for pair, chosen in enumerate(flat) if chosen == e] for e in range(count)
    ]


@every_type
@pytest.mark.parametrize("limit", [0, 1.5])
def test_the_small_kernels_follow_their_formulas(backend, dtype, limit):
    device, kernels = backend
    gate, up, shared = (3 * torch.randn(rows, 1100, device=device).to(dtype) for rows in (6, 6, 2))
    weights, scales = torch.rand(2, 3, device=device), torch.randn(1100, device=device)
    g, u, bound = gate.cpu().double(), up.cpu().double(), limit or math.inf
    g = g.clamp_max(bound)
    assert_near(kernels.swiglu(gate, up, limit), g / (1 + (-g).exp()) * u.clamp(-bound, bound), dtype)
    summed = torch.einsum("tc,tch->th", weights.cpu().double(), u.view(2, 3, -1)) + shared.cpu().double()
    assert_near(kernels.combine(up, weights, shared), summed, dtype)
    normalised = u / (u.square().mean(1, keepdim=True) + 0.5).sqrt() * scales.cpu()
    assert_near(kernels.rms_norm(up, Norm(0.5, scales)), normalised, dtype)


def exact_scores(logits, scoring):
    logits = logits.double()
    return {
        "sqrtsoftplus": logits.exp().log1p().sqrt(),
        "sigmoid": logits.sigmoid(),
        "softmax": logits.softmax(1),
    }[scoring]


@pytest.mark.parametrize("scoring", ["sqrtsoftplus", "sigmoid", "softmax"])
@pytest.mark.parametrize(("count", "choices"), [(1, 1), (5, 5), (384, 6), (1000, 3)])
@pytest.mark.parametrize("by_hash", [False, True])
def test_routing_chooses_by_biased_scores_and_weighs_by_unbiased(backend, scoring, count, choices, by_hash):
    device, kernels = backend
    # float64 can still hold the scores of these logits, and float32 cannot.
    logits = torch.randn(6, count) * 2 + torch.tensor([0, 0, -12, -30, -300, 300])[:, None]
    bias, table, ids = (
        torch.randperm(count) / count,
        torch.rand(9, count).topk(choices).indices,
        torch.randint(9, (6,)),
    )
    router = Router(
        scoring, choices, 2.5, *((None, table.int().to(device)) if by_hash else (bias.to(device), None))
    )
    experts, weights = kernels.route(logits.to(device), ids.to(device), router)
    scores = exact_scores(logits, scoring)
    expected = table[ids] if by_hash else (scores + bias).topk(choices).indices
    chosen = scores.gather(1, expected)
    assert experts.tolist() == expected.tolist()
    torch.testing.assert_close(
        weights.cpu().double(), 2.5 * chosen / chosen.sum(1, keepdim=True), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("scoring", ["sqrtsoftplus", "sigmoid", "softmax"])
def test_routing_survives_any_logits_and_breaks_ties_low(backend, scoring):
    device, kernels = backend
    logits = torch.tensor([0.0, 1e38, -1e38, math.inf, -math.inf, math.nan])[:, None].repeat(1, 7).to(device)
    router = Router(scoring, 3, 1.5, torch.zeros(7, device=device), None)
    experts, weights = kernels.route(logits, torch.zeros(6, dtype=torch.int64, device=device), router)
    assert experts.tolist() == [[0, 1, 2]] * 6
    torch.testing.assert_close(weights, torch.full_like(weights, 0.5))


def test_three_terms_hold_every_bit_of_a_weight():
    weights = torch.randn(24, 4096) * 2.0 ** torch.randint(-40, 40, (24, 1))
    assert torch.equal(as_terms(weights).double().sum(0), weights.double())


@pytest.mark.long_except("[3-")
@every_type
@pytest.mark.parametrize(
    ("tokens", "count", "hidden"), [(3, 4, 4096), (3, 3, 72), (3, 1, 8), (70, 8, 200), (520, 2, 300)]
)
def test_the_stream_kernels_equal_their_twins(triton_device, dtype, tokens, count, hidden):
    """The twins are checked against transformers in test_model.py."""

    def noise(*shape):
        return torch.randn(shape).to(triton_device)

    streams, output = noise(tokens, count, hidden).to(dtype), noise(tokens, hidden).to(dtype)
    for size in (count, count * (count + 2)):
        mixer = Mixer(
            as_terms(noise(size, count * hidden) * hidden**-0.5),
            noise(size),
            noise(3),
            1e-3,
            5,
            Norm(1e-2, noise(hidden)),
        )
        x, mixing = TRITON.read_streams(streams, mixer)
        torch.testing.assert_close((x, mixing), TORCH.read_streams(streams, mixer))
    torch.testing.assert_close(
        *(kernels.write_streams(streams, output, mixing) for kernels in (TRITON, TORCH))
    )
