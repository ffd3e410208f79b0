"""Decompression gives every byte that can be recovered, and knows when a stream stops short."""

import hashlib
import struct

import numpy as np
import pytest
import zstandard
from sample_data import PACKERS, write

from leadline.data.io.files import InputFile

CONTENT = np.random.default_rng(0).integers(16, size=300_000, dtype=np.uint8).tobytes()
SKIPPABLE_FRAME = struct.pack("<II", 0x184D2A50, 4) + b"meta"


def read(tmp_path, packed, block_bytes=1 << 16):
    """Return the content, and whether the file was found to be truncated."""
    file = InputFile(write(tmp_path / "sample", packed))
    return b"".join(file.blocks(block_bytes)), file.truncated


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".xz", ".bz2"])
def test_concatenated_streams_are_all_read(tmp_path, suffix):
    packed = b"".join(map(PACKERS[suffix], (CONTENT, b"", CONTENT[:99])))
    assert read(tmp_path, packed) == (CONTENT + CONTENT[:99], False)


def test_skippable_zstd_frames_are_skipped(tmp_path):
    assert read(tmp_path, SKIPPABLE_FRAME + zstandard.compress(CONTENT) + SKIPPABLE_FRAME) == (CONTENT, False)


@pytest.mark.parametrize("block_bytes", [1000, 1 << 16, 1 << 22])
def test_truncated_zstd_gives_every_byte_before_the_cut(tmp_path, block_bytes):
    packed = zstandard.compress(CONTENT[:100_001]) + zstandard.compress(CONTENT)[:20]
    assert read(tmp_path, packed, block_bytes) == (CONTENT[:100_001], True)


def test_truncated_gzip_gives_every_byte_before_the_cut(tmp_path):
    packed = PACKERS[".gz"](CONTENT[:100_001]) + PACKERS[".gz"](CONTENT)[:10]
    assert read(tmp_path, packed, 1 << 22) == (CONTENT[:100_001], True)


def test_zstd_with_a_long_window_is_read(tmp_path):
    parameters = zstandard.ZstdCompressionParameters(window_log=28)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    packed = compressor.compress(CONTENT) + compressor.flush()
    assert zstandard.get_frame_parameters(packed).window_size == 1 << 28
    assert read(tmp_path, packed) == (CONTENT, False)
    assert read(tmp_path, packed[:-1])[1]


def test_digest_is_of_the_file_or_of_the_archives_member(tmp_path):
    path = write(tmp_path / "a.zip", CONTENT)
    assert InputFile(path).sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert InputFile(path, "member").sha256 == hashlib.sha256(CONTENT).hexdigest()
