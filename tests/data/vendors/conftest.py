import pytest
from sample_data import read_in_small_blocks, write

import leadline


@pytest.fixture(params=["whole", "in small blocks"])
def read(request, tmp_path, monkeypatch):
    """Read texts as gzipped files, once whole and once cut at awkward places."""
    if request.param != "whole":
        read_in_small_blocks(monkeypatch, 101)
    return lambda *texts, **options: leadline.read(
        [write(tmp_path / f"{i}.gz", "".join(text)) for i, text in enumerate(texts)], **options
    )
