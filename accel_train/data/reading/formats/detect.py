"""Tells a file's format by its content, and by its name only where the content leaves a choice."""

import re
from collections.abc import Iterator
from itertools import chain

from accel_train.config.reading import Format, ReadingSettings
from accel_train.data.reading.fields import Fields
from accel_train.data.reading.formats import columnar, delimited, objects, plain
from accel_train.data.reading.formats.stream import Text, read_bytes
from accel_train.data.reading.sources import File
from accel_train.data.schema import Row
from accel_train.errors import UserError

_PLAIN = {"text": plain.read_lines, "paragraph": plain.read_paragraphs, "file": plain.read_file}
_FOREIGN = {
    rb"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or text",
    rb"%PDF-\d": "a PDF. Extract its text",
    rb"(?s).{257}ustar(\0| +\0)": "a tar archive. Unpack it",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
}
_KEY = r'\s*"[^"\n]*"\s*:'
_OBJECT = re.compile(r"\s*\{" + _KEY)
_DOCUMENT = re.compile(r"\s*(\[\s*\{|\{\s*[\r\n])" + _KEY)


def read_rows(file: File, fields: Fields, settings: ReadingSettings) -> Iterator[Row]:
    content = read_bytes(file)
    head = next(content, b"")
    if head.startswith(columnar.SIGNATURES):
        return columnar.read_table(file, head, fields)
    for signature, kind in _FOREIGN.items():
        if re.match(signature, head):
            raise UserError(f"{file.name} is {kind}.")
    text = Text(file, chain([head], content), settings.encoding)
    if text.head.count("\0") > 1 + len(text.head) // 10:
        raise UserError(f"{file.name} is full of NUL bytes. If it is text, try data.encoding=utf-16le.")
    format = _detect(text, fields) if settings.format == "auto" else settings.format
    if format in _PLAIN:
        if not fields.bare:
            needs = " and ".join(column.name for column in fields.required)
            raise UserError(f"data.format={format} finds one text in a record, but this run needs {needs}. Unset it.")
        return _PLAIN[format](text)
    if format == "jsonl":
        return objects.read_lines(text)
    if format == "json":
        return objects.read_document(text)
    return delimited.read_table(text, fields, settings)


def _detect(text: Text, fields: Fields) -> Format:
    """`csv` stands for any table here: `cells` tells the separator and the quoting."""
    lines = [line.strip() for line in text.head.lstrip().split(text.newline, 20)[:20] if line.strip()] or [""]
    # The last line may be cut short, by the head's end or the file's.
    whole = sum(bool(_OBJECT.match(line)) and (line.endswith("}") or line is lines[-1]) for line in lines)
    if objects.ARCHIVE.match(text.head) or _DOCUMENT.match(text.head):
        return "json"
    if 2 * whole >= len(lines):
        return "jsonl"
    if text.suffix in (".json", ".jsonl", ".ndjson"):
        return "json" if text.suffix == ".json" or lines[0].startswith("[") else "jsonl"
    header = re.fullmatch(r'"?\w*"?([,;\t]"?\w+"?)+', lines[0]) and fields.all_in(re.findall(r"\w+", lines[0]))
    return "csv" if header or not fields.bare or text.suffix in (".csv", ".tsv") else "text"
