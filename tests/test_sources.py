import pickle
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from launch import decode, encode, fit_norm, normalization

import common
from common import Fields, InputError, window_starts


def read(source, ndim=2, channels=None):
    fields = Fields("data", source, ndim, channels)
    return np.stack([fields.read(row) for row in range(len(fields))])


@pytest.fixture
def x():
    x = np.arange(12 * 2 * 3 * 5).reshape(12, 2, 3, 5) % 251
    np.save("x.npy", x)
    return x


@pytest.mark.parametrize("dtype", ["u1", ">i2", "<i8", "f2", ">f4", ">f8", "g"])
@pytest.mark.parametrize("order", "CF")
def test_any_dtype_byte_order_and_memory_order(x, dtype, order):
    np.save("y.npy", x.astype(dtype, order=order))
    np.testing.assert_array_equal(read("y.npy"), x)


def test_globs_are_in_natural_order_and_hold_samples_or_stacks(x):
    for index, sample in enumerate(x):
        np.save(f"sample_{index}.npy", sample)
        np.save(f"plane_{index}.npy", sample[0])
    np.save("stack_2.npy", x[:5])
    np.save("stack_10.npy", x[5:])
    np.testing.assert_array_equal(read("sample_*.npy"), x)
    np.testing.assert_array_equal(read("plane_*.npy"), x[:, :1])
    np.testing.assert_array_equal(read("stack_*.npy"), x)
    assert window_starts(Fields("data", "stack_*.npy", 2), 3).tolist() == [0, 1, 2, 5, 6, 7, 8, 9]


def test_one_leading_axis(x):
    np.save("a[1].npy", x[0])
    assert read("a[1].npy").shape == (2, 1, 3, 5)
    assert read("a*.npy").shape == (1, 2, 3, 5)
    assert read({"path": "a[1].npy", "layout": "CX"}).shape == (1, 2, 3, 5)
    assert read({"path": "a*.npy", "layout": "NX"}).shape == (2, 1, 3, 5)
    assert read("a[1].npy", channels=2).shape == (1, 2, 3, 5)
    assert read("a*.npy", channels=1).shape == (2, 1, 3, 5)
    with pytest.raises(InputError, match="has 1 channels; the model needs 2"):
        read({"path": "a[1].npy", "layout": "NX"}, channels=2)


def test_objects_pick_and_lists_join(x):
    split = np.array([b"train"] * 4 + [b"valid"] * 2 + [b"train"] * 6)
    np.savez_compressed("x.npz", fields=x, other=-x, split=split)
    picked = {"path": "x.npz", "key": "other", "rows": "valid", "channels": [1]}
    joined = read((picked, {"path": "x.npy", "rows": [7, 9], "channels": [1, 0]}))
    np.testing.assert_array_equal(joined, np.concatenate([-x[4:6, 1:], x[7:9, ::-1]], axis=1))
    with_a_gap = Fields("data", picked | {"rows": "train"}, 2)
    assert window_starts(with_a_gap, 4).tolist() == [0, 4, 5, 6]


def test_more_files_than_descriptors():
    for index in range(300):
        np.save(f"{index}.npy", np.full((2, 2), index))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        assert read("*.npy")[:, 0, 0, 0].tolist() == list(range(300))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("pickled.npy", "cannot read pickled.npy"),
        ("short.npy", "cannot read short.npy"),
        ("empty.npy", "cannot read empty.npy"),
        ("complex.npy", "complex128"),
        ("box.npy", "check ndim"),
        ("x*.npy", "x_wide.npy has samples of"),
        ("two.npz", r"holds \['a', 'b'\]"),
        ({"path": "x.npy", "rows": [0, 13]}, "pass its 12 rows"),
        ({"path": "x.npy", "rows": [3, 3]}, "selects no sample"),
        ({"path": "x.npy", "rows": "train"}, "no member 'split'"),
        ({"path": "x.npy", "channels": [2]}, "from 0 to 1"),
        ({"path": "x.npy", "chanels": [0]}, "nearest is 'channels'"),
        (("x.npy", "x_wide.npy"), "must agree"),
    ],
)
def test_unreadable_data_is_named(x, source, message):
    Path("pickled.npy").write_bytes(pickle.dumps(x))
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-8])
    Path("empty.npy").touch()
    np.save("complex.npy", x * 1j)
    np.save("box.npy", x[None])
    np.save("x_wide.npy", np.zeros((12, 2, 3, 6)))
    np.savez("two.npz", a=x, b=x)
    with pytest.raises(InputError, match=message):
        read(source)


def test_statistics_match_numpy_across_scales_and_missing_cells(rng):
    scale = np.array([1e-2, 1e-5, 0, 1]).reshape(4, 1, 1)
    x = rng.standard_normal((9, 4, 6, 7)) * scale + np.array([1e5, 0, 0.1, 0]).reshape(4, 1, 1)
    x[:, 3] = np.exp(x[:, 3]) * (x[:, 3] > 0)
    x[rng.random(x.shape) < 0.2] = x[0, 1] = x[:, 0, 2, 3] = np.nan
    norm = normalization(x, ("none", "none", "none", "log"), 0.1)

    transformed = np.concatenate([x[:, :3], np.log(x[:, 3:] + 0.1)], axis=1)
    np.testing.assert_allclose(norm.mean.ravel(), np.nanmean(transformed, (0, 2, 3)), rtol=1e-12)
    np.testing.assert_allclose(norm.std.ravel(), np.nanstd(transformed, (0, 2, 3)), 1e-7, 1e-15)
    assert norm.never_seen.nonzero().tolist() == [[0, 2, 3]]

    z = encode(norm, x)
    np.testing.assert_allclose(np.nanstd(z, (0, 2, 3)), [1, 1, 0, 1], atol=1e-5)  # σ_data = 1
    np.testing.assert_allclose(decode(norm, z)[:, :3], x[:, :3], rtol=1e-5)
    np.testing.assert_allclose(decode(norm, z)[:, 3], x[:, 3], rtol=1e-5, atol=1e-7)
    extreme = decode(norm, np.full((4, 1, 1), -50.0))
    assert extreme[2] == np.float32(0.1) and extreme[3] == 0  # still constant; never negative


def test_half_precision_does_not_overflow_and_inf_is_refused():
    x = np.full((3, 1, 64, 64), 60000, np.float16)
    x[:, :, ::2] = -60000
    assert normalization(x).std.item() == 60000
    x[2, 0, 0, 0] = np.inf
    with pytest.raises(InputError, match="sample 2 holds inf"):
        fit_norm(x)


def test_statistics_read_a_large_sample_in_slabs(rng, monkeypatch):
    monkeypatch.setattr(common, "SLAB", 100)
    sizes, read = [], Fields.read
    monkeypatch.setattr(Fields, "read", lambda *a: sizes.append(read(*a).numel()) or read(*a))
    x = rng.random((3, 2, 40, 10))
    assert normalization(x).mean.flatten().tolist() == pytest.approx(x.mean((0, 2, 3)))
    assert max(sizes) == 100


def test_readers_take_one_core_each_and_leave_the_others_theirs():
    torch.set_num_threads(2)
    try:
        for found, _ in common.prefetch(lambda _: torch.get_num_threads(), range(4), 2):
            assert (found, torch.get_num_threads()) == (1, 2)
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    "text", ["h\n0,31\n0,05\n", "sep=;\nh\n0,31\n0,05\n", "# A title\nh\n0.31\n0.05"]
)
def test_one_named_column_reads_with_either_decimal_mark(text):
    Path("p.csv").write_text(text)
    table, names = common.open_table("p.csv")
    assert (table.tolist(), names) == ([[0.31], [0.05]], ["h"])


@pytest.mark.parametrize(
    "text, cause", [("0,31\n0,05\n", "decimal comma"), ("Spring 2001\nh,s\n0.3,0.8\n", "title")]
)
def test_an_ambiguous_table_is_refused_with_the_cause(text, cause):
    Path("p.csv").write_text(text)
    with pytest.raises(common.InputError, match=cause):
        common.open_table("p.csv")
