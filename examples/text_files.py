"""Reads text as editors and spreadsheets save it, for gpt.py and seq2seq.py."""

import codecs
from pathlib import Path


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 that begins with a byte order mark. Every line ends in a line feed alone."""
    content = path.read_bytes()
    if content.startswith(b"PK\3\4"):
        raise ValueError(f"{path} is a zip archive or an office document; save it as plain text")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} of {path} is not in UTF-8; save the file in that encoding") from None
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, so it is not text in UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
