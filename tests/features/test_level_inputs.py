import numpy as np
from made_up import dbn_bytes, mirrored, record, write

import leadline
from leadline.data.synthetic import synthetic_market
from leadline.features.sets import BOOK_AND_LEVELS


def test_level_inputs_on_worked_numbers(tmp_path):
    books = [
        record(0, bids=((100.0, 2),), asks=((100.5, 6),)),
        record(1, bids=((100.25, 4), (99.5, 8)), asks=((101.0, 4),)),
    ]
    inputs = BOOK_AND_LEVELS.compute(leadline.read(write(tmp_path / "data", dbn_bytes(books))))
    # The previous mid is 100.25, the tick 0.25, and the mean best queue 4.
    top, second = [np.log(4), 0, np.log(4), 2 * np.log(2)], [-np.log(4), -np.log(3), np.log(4), np.log(3)]
    np.testing.assert_allclose(inputs[1, 40:], [*top, *second, *[0] * 32], atol=1e-6)


def test_mirror_image_changes_only_the_signs_that_are_declared():
    market = synthetic_market(9000)
    plain, mirror = (BOOK_AND_LEVELS.compute(own) for own in (market, mirrored(market)))
    np.testing.assert_allclose(mirror, plain * BOOK_AND_LEVELS.signs, atol=1e-5)
