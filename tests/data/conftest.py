import pytest
from sample_data import dbn_bytes, write

import leadline


@pytest.fixture
def read(tmp_path):
    """Read several files together. A list of records becomes a DBN file."""

    def read(*contents, **options):
        files = [dbn_bytes(content) if isinstance(content, list) else content for content in contents]
        return leadline.read([write(tmp_path / str(i), file) for i, file in enumerate(files)], **options)

    return read
