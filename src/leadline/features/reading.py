"""Reading a market together with its features, which the cache then holds too."""

import hashlib
from pathlib import Path

from leadline.data.config import ReadConfig
from leadline.data.market import BookKey, Market
from leadline.data.reading import open_market
from leadline.features import sets

_FEATURE_CODE = hashlib.sha256(Path(sets.__file__).read_bytes()).hexdigest()  # every key covers the native part


def read_with_features(
    source: object, config: ReadConfig, preferred_book: BookKey | None = None, *, announce: bool = False
) -> Market:
    """Reads a market. `preferred_book` names the book to take if there are several and the settings choose none."""
    with open_market(source, config, preferred_book, _FEATURE_CODE, announce=announce) as stored:
        if "features" not in stored.index["columns"]:
            for chunk in sets.feature_chunks(stored.market()):
                stored.append("features", chunk)
            stored.save_index()
        return stored.market().with_cached(stored.column("features"), config)
