"""Slots, row bytes, appends and copies."""

import math
import struct

import pytest
import torch

from hisparse import LayoutError
from hisparse.kernels.backend import TORCH, TRITON
from hisparse.kernels.rows import codec
from hisparse.kernels.rows.slots import NewRows
from hisparse.kernels.rows.store import RowStore
from hisparse.layout import formats
from tests.support import ROW_FORMATS, host_store, ints, poisoned_store, synchronize, tokens_at

every_format = pytest.mark.parametrize("format", ROW_FORMATS.values(), ids=ROW_FORMATS)


def varied_rows(count, elements):
    """Magnitudes from below the scale's floor to far above e4m3's range, and some edge cases."""
    rows = torch.randn(count, elements) * 10 ** torch.linspace(-7, 5, count)[:, None]
    rows[0] = 0
    rows[1] = torch.linspace(-448, 448, elements)
    rows[2] = torch.linspace(-448.01, 448.01, elements)
    return rows


def tile_bytes(values):
    """The published rule, in plain Python: the e4m3 bytes of a tile, and the exponent of its scale."""
    exponent = math.ceil(math.log2(max(*map(abs, values), 1e-4) / 448))
    table = [
        (code & 7) / 512 if code < 8 else (8 + (code & 7)) * 2.0 ** ((code >> 3) - 10) for code in range(127)
    ]

    def nearest(value):
        code = min(range(127), key=lambda code: (abs(table[code] - abs(value) / 2.0**exponent), code & 1))
        return code | (128 if math.copysign(1, value) < 0 else 0)

    return bytes(map(nearest, values)), exponent


def raw(tensor):
    return bytes(tensor.cpu().contiguous().view(torch.uint8).tolist())


def appended_page(backend, format, rows, slots):
    device, kernels = backend
    store = poisoned_store(format, 128, 64, device)
    kernels.append(rows.to(device), (store, ints(slots, device)))
    return store, raw(store.pages.flatten())


def test_v4_rows_lie_where_flashmla_reads_them(backend):
    rows, slots = varied_rows(6, 512), [0, 1, 63, 64, 100, 127]
    store, memory = appended_page(backend, formats.v4_fp8(), rows, slots)
    expected = bytearray(b"\xff" * 2 * 37440)
    for row, slot in zip(rows, slots, strict=True):
        page, index = slot // 64 * 37440, slot % 64
        codes, exponents = zip(*(tile_bytes(tile.tolist()) for tile in row[:448].split(64)), strict=True)
        expected[page + 576 * index : page + 576 * (index + 1)] = b"".join(codes) + raw(row[448:].bfloat16())
        tail = page + 576 * 64 + 8 * index
        expected[tail : tail + 8] = bytes([exponent + 127 for exponent in exponents] + [0])
    assert memory == expected
    assert store.flashmla_view().shape == (2, 64, 1, 584)
    assert store.flashmla_view().stride(0) == 37440


def test_v32_rows_are_656_contiguous_bytes(backend):
    rows = varied_rows(5, 576)
    _, memory = appended_page(backend, formats.v32_fp8(), rows, range(62, 67))
    for slot, row in enumerate(rows, 62):
        codes, exponents = zip(*(tile_bytes(tile.tolist()) for tile in row[:512].split(128)), strict=True)
        scales = struct.pack("<4f", *(2.0**exponent for exponent in exponents))
        assert memory[656 * slot : 656 * (slot + 1)] == b"".join(codes) + scales + raw(row[512:].bfloat16())


def test_a_page_of_keys_ends_with_their_scales(backend):
    rows = varied_rows(5, 128)
    _, memory = appended_page(backend, formats.key_fp8(), rows, range(5))
    for slot, row in enumerate(rows):
        codes, exponent = tile_bytes(row.tolist())
        assert memory[128 * slot : 128 * (slot + 1)] == codes
        assert struct.unpack_from("<f", memory, 64 * 128 + 4 * slot) == (2.0**exponent,)


def test_every_finite_e4m3_code_converts_as_torch_converts_it():
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    assert torch.equal(codec.e4m3_to_float(codes), codes.view(torch.float8_e4m3fn).float())


@every_format
def test_decoding_returns_the_values_within_the_formats_rounding(format):
    rows = torch.randn(50, format.elements) * 30
    decoded = codec.decode(codec.encode(rows, format), format)
    relative = 2**-4 if format.fp8_elements else {2: 2**-8, 4: 0}[format.plain_bytes]
    torch.testing.assert_close(decoded, rows, rtol=relative, atol=1e-3 * bool(format.fp8_elements))


def test_only_a_token_that_closes_a_row_gets_its_slots(backend):
    device, kernels = backend
    resident, host = [[7, -1, -1], [3, 30_000_000, -1]], [[4, 5, 6], [9, 1, 0]]
    tokens = [(0, -1), *((1, position) for position in range(250, 520)), (0, 255), (0, 259)]
    out = NewRows(*ints([[7] * len(tokens)] * 2, device), ints([[7] * len(tokens)] * 3, device))
    kernels.new_slots(
        tokens_at(*zip(*tokens, strict=True), device), ints(resident, device), ints(host, device), 4, out
    )
    rows = [position // 4 if position % 4 == 3 and position > 0 else -1 for _, position in tokens]

    def slots(table):
        pages = [
            table[line][row // 64] if row >= 0 else -1 for (line, _), row in zip(tokens, rows, strict=True)
        ]
        return [page * 64 + row % 64 if page >= 0 else -1 for page, row in zip(pages, rows, strict=True)]

    assert (out.numbers.tolist(), out.host.tolist(), out.device.tolist()) == (
        rows,
        slots(host),
        [slots(resident)] * 3,
    )


@every_format
def test_packed_rows_are_appended_as_they_are_and_nothing_else_is_written(backend, format):
    device, kernels = backend
    given, packed = (
        poisoned_store(format, 70, 64, device),
        torch.randint(255, (70, 1, format.row_bytes)).byte(),
    )
    given.write(torch.arange(70), packed)
    store, (mirror, _memory) = poisoned_store(format, 130, 64, device), host_store(format, 130, device)
    places = [{1: 129, 66: 0}, {1: 5, 2: 64}]  # By token.
    slots = [ints([own.get(token, -1) for token in range(67)], device) for own in places]
    kernels.append(given, (store, slots[0]), (mirror, slots[1]))
    synchronize(device)
    for target, own in zip((store, mirror), places, strict=True):
        wanted = torch.full((130, 1, format.row_bytes), 255, dtype=torch.uint8)
        wanted[[*own.values()]] = packed[[*own]]
        assert torch.equal(target.read(torch.arange(130)).cpu(), wanted)


@every_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_append_equals_its_twin_on_the_device_and_in_the_mirror(triton_device, format, dtype):
    rows = varied_rows(24, format.elements).to(triton_device, dtype)
    slots, mirror_slots = (ints(torch.randperm(130)[:24], triton_device) for _ in range(2))
    slots[3::3], mirror_slots[4::4] = -1, -1
    rows[12] = math.nan  # It has neither slot.
    results = []
    for kernels in (TRITON, TORCH):
        store, (mirror, _memory) = (
            poisoned_store(format, 130, 64, triton_device),
            host_store(format, 130, triton_device),
        )
        kernels.append(rows, (store, slots), (mirror, mirror_slots))
        synchronize(triton_device)
        results.append(
            [codec.gather(s, torch.arange(130, device=s.pages.device)).cpu() for s in (store, mirror)]
        )
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    for values, used in zip(results[0], (slots, mirror_slots), strict=True):
        assert values.isfinite().all(1).nonzero()[:, 0].tolist() == sorted(used[used >= 0].tolist())


@every_format
@pytest.mark.parametrize("layers", [1, 3])
def test_fetch_moves_the_listed_rows_and_no_other_byte(backend, format, layers):
    device, kernels = backend
    host, _memory = host_store(format, 200, device, layers)
    host.pages.random_(256)
    target = poisoned_store(format, 192, 64, device, layers)
    sources, targets = torch.randint(200, (4, 30)), torch.randperm(192)[:120].view(4, 30)
    sources[0, 3], targets[0, 5], counts = -1, -1, [30, 0, 1, 17]
    expected, body, tail = target.pages.cpu().clone(), format.body_bytes, format.tail_bytes
    for line, count in enumerate(counts):
        for source, slot in zip(sources[line, :count].tolist(), targets[line, :count].tolist(), strict=True):
            if source >= 0 and slot >= 0:
                page, row = expected[slot // 64], slot % 64
                page[:, row * body :][:, :body] = host.pages[source, :, :body]
                page[:, 64 * body + row * tail :][:, :tail] = host.pages[source, :, body : body + tail]
    kernels.copy_rows(host, target, ints(sources, device), ints(targets, device), ints(counts, device))
    assert torch.equal(target.pages.cpu(), expected)


def test_an_engines_padded_cache_is_wrapped_without_a_copy():
    memory = torch.zeros(3 * 2 * 37440, dtype=torch.uint8)
    second_layer = memory.as_strided((3, 64, 1, 584), (2 * 37440, 584, 584, 1), 37440)
    TORCH.append(torch.ones(1, 512), (RowStore.wrap(second_layer, formats.v4_fp8()), ints([65], "cpu")))
    assert memory.nonzero().min() == 3 * 37440 + 576


@pytest.mark.parametrize(
    ("shape", "strides", "offset", "cause"),
    [
        ((4, 64, 1, 584), (37376, 584, 584, 1), 0, "not a multiple of 576"),
        ((4, 64, 1, 584), (36864, 584, 584, 1), 0, "overlap"),
        ((4, 64, 1, 584), (0, 584, 584, 1), 0, "overlap"),
        ((4, 64, 1, 584), (46080, 640, 640, 1), 0, "contiguous"),
        ((4, 64, 1, 584), (37440, 1, 1, 64), 0, "contiguous"),
        ((4, 64, 1, 584), (37440, 584, 584, 1), 8, "16-byte"),
        ((4, 64, 1, 576), (37440, 576, 576, 1), 0, "584-byte rows"),
    ],
)
def test_a_tensor_that_does_not_fit_the_format_is_refused(shape, strides, offset, cause):
    tensor = torch.zeros(200_000, dtype=torch.uint8).as_strided(shape, strides, offset)
    with pytest.raises(LayoutError, match=cause):
        RowStore.wrap(tensor, formats.v4_fp8())
