import numpy as np
import pytest
import torch

from leadline.runtime.transfers import copy_ranges, upload_batch


def test_ranges_land_where_they_are_sent_and_nowhere_else():
    source = np.random.default_rng(0).random((1_500_000, 3), np.float32)
    source.flags.writeable = False
    target, expected = np.zeros((2, *source.shape), np.float32)
    ranges = [(7, 100, 1_400_001), (1_499_999, 0, 1), (5, 1_500_000, 0)]
    for start, destination, rows in ranges:
        expected[destination : destination + rows] = source[start : start + rows]
    copy_ranges(source, target, ranges)
    assert np.array_equal(target, expected)


@pytest.mark.parametrize("row_range", [(-1, 0, 1), (0, -1, 1), (0, 0, -1), (3, 0, 2), (0, 5, 2)])
def test_range_outside_an_array_is_refused(row_range):
    with pytest.raises(ValueError, match="outside"):
        copy_ranges(np.ones(4, bool), np.zeros(6, bool), [row_range])


def test_upload_pads_short_sequences_with_zeros(device):
    columns = np.arange(1, 13, dtype=np.float32).reshape(6, 2), np.ones(6, bool)
    values, flags = upload_batch(columns, [range(1, 3), range(5, 6)], 2, torch.device(device)).received()
    assert values.tolist() == [[[3, 4], [5, 6]], [[11, 12], [0, 0]]]
    assert flags.tolist() == [[True, True], [True, False]]
