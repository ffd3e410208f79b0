"""Text in any common encoding and with any line ending, cut at the ends of lines."""

import codecs
import re
from collections.abc import Callable, Iterator

from leadline.data.io.inputs import InputFile
from leadline.runtime.errors import LeadlineError

MAX_LINE_BYTES = 16 << 20
_BLOCK_BYTES = 4 << 20


def encoding_of(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, high_bytes in ("utf-16-le", head[1:16:2]), ("utf-16-be", head[0:16:2]):
        if not any(high_bytes):
            return encoding
    return "utf-8-sig"


def first_lines(head: bytes, count: int) -> list[str]:
    return re.split("\r\n|\r|\n", head.decode(encoding_of(head), errors="replace"), maxsplit=count)[:count]


def whole_lines(source: InputFile, looks_cut: Callable[[bytes, bytes], bool], skip: int = 0) -> Iterator[bytes]:
    """Blocks of UTF-8 that end in a line feed.

    Many programs leave the last line's end off. `looks_cut` gets that line and the one before it, and says whether
    the file was cut instead.
    """
    rest, last_line = b"", b""
    for block in _normalised(source):
        text, newline, rest = (rest + block).rpartition(b"\n")
        if len(rest) > MAX_LINE_BYTES:
            raise LeadlineError(f"{source}: a line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
        text += newline
        while skip and text:
            text, skip = text.partition(b"\n")[2], skip - 1
        if text:
            last_line = text[text.rfind(b"\n", 0, -1) + 1 : -1]
            yield text
    if rest.strip(b" \t\0\x1a") and not skip:
        source.cut_off = source.cut_off or looks_cut(rest, last_line)
        if not source.cut_off:
            yield rest + b"\n"


def require_short_lines(source: InputFile) -> None:
    next(whole_lines(source, lambda line, before: False), None)


def _normalised(source: InputFile) -> Iterator[bytes]:
    decoder, encoding, after_return = None, "", False
    for block in source.blocks(_BLOCK_BYTES):
        if decoder is None:
            encoding = encoding_of(block)
            decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
        if not (encoding == "utf-8-sig" and block.isascii()):
            block = decoder.decode(block).encode()
        if after_return:
            block = block.removeprefix(b"\n")
        after_return = block.endswith(b"\r")
        yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block
