"""Reads the records of a source: it tells each file's format, and fills the task's columns from its rows."""

import re
import reprlib
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Literal

from accel_train.config.settings import Format, ReadingSettings
from accel_train.data.reading.fields import FieldMap
from accel_train.data.reading.formats.arrow import PARQUET, SIGNATURES, parquet_pieces, read_arrow
from accel_train.data.reading.formats.conll import is_conll, joined_into_sentences, read_conll
from accel_train.data.reading.formats.csv import is_numbered, read_csv
from accel_train.data.reading.formats.json import ARCHIVE, read_json, read_jsonl
from accel_train.data.reading.formats.parallel import read_pairs, refuse_lone_side
from accel_train.data.reading.formats.stream import TextStream, read_bytes
from accel_train.data.reading.formats.text import is_fasttext, read_fasttext, read_file, read_lines, read_paragraphs
from accel_train.data.reading.id_files import ID_SUFFIXES
from accel_train.data.reading.sources import Source
from accel_train.data.reading.stores import File, Piece
from accel_train.data.records import BadRecord, Record, Row, Schema
from accel_train.errors import UserError

_PLAIN = {"text": read_lines, "paragraph": read_paragraphs, "file": read_file}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_FOREIGN = {
    rb"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or text",
    rb"%PDF-\d": "a PDF. Extract its text",
    rb"(?s).{257}ustar(\0| +\0)": "a tar archive. Unpack it",
    rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a": "a picture. Only text can be read",
    rb"7z\xbc\xaf|Rar!\x1a": "an archive. Unpack it",
    rb"SQLite format 3\0": "a database. Export its table as CSV",
    rb"\x80[\x02-\x05][\x95\]}(c]|\x93NUMPY": "a pickle or an array. Save its records as JSON lines",
    rb"\{\\rtf1": "rich text. Save it as plain text",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
}
_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*)*+<(!doctype\s+html|html|head|body|meta|error>\s*<code)\b",
    re.IGNORECASE | re.DOTALL,
)
_KEY = r'\s*"[^"\n]*"\s*:'
_OBJECT = re.compile(r"\s*\{" + _KEY)
_DOCUMENT = re.compile(r"\s*(\[\s*\{|\{\s*[\r\n])" + _KEY)


def read_records(
    source: Source, schema: Schema, settings: ReadingSettings, on_skip: Callable[[str], None]
) -> Iterator[Record]:
    """Streams the records. A bad one stops the reading or, if the settings say so, goes to `on_skip`."""
    record = first_problem = None

    def skip(place: str, bad: BadRecord) -> None:
        nonlocal first_problem
        first_problem = first_problem or f"{place}: {bad.reason}. {bad.remedy}."
        on_skip(f"{place}: {bad.reason}")

    for file in source.files:
        for record in file_records(file, schema, settings, skip):
            yield record
    if record is None:
        why = f"All were skipped, the first at {first_problem}" if first_problem else "Check that it was saved whole."
        raise UserError(f"{source.name} holds no records. {why}")


def file_records(
    file: File,
    schema: Schema,
    settings: ReadingSettings,
    on_skip: Callable[[str, BadRecord], None],
    piece: Piece | None = None,
) -> Iterator[Record]:
    """Streams the records of one file, or of one of its `pieces`."""
    name, fields = file.name, FieldMap(schema, settings)
    if piece:
        _settle(replace(file, on_read=bool), fields, settings)
    for line, row in fields.review(read_rows(file, fields, settings, piece)):
        if type(row) is str and fields.bare:
            yield Record({fields.bare: row}, f"{name}:{line}")
        elif not (isinstance(row, dict) and _is_blank(row)):
            try:
                record = fields.record(_columns(row), f"{name}:{line}")
            except BadRecord as bad:
                if settings.on_bad_record == "stop":
                    raise bad.unskipped(f"{name}:{line}") from None
                on_skip(f"{name}:{line}", bad)
            else:
                yield record


def pieces(file: File, schema: Schema, settings: ReadingSettings, cuts: Sequence[Piece], sha256: str) -> list[Piece]:
    """Returns the pieces whose records, end to end, are the file's, or none. `cuts` divide its bytes at line ends."""
    fields = FieldMap(schema, settings)
    if file.target or not _settle(file, fields, settings):
        return []
    with file.open() as stream:
        stored = stream.read(1024)
    if stored.startswith(SIGNATURES):
        return parquet_pieces(file, sha256) if stored.startswith(PARQUET) else []
    text = _text(file, read_bytes(file), settings)
    is_plain_utf8 = settings.encoding == "utf-8" and stored.removeprefix(BOM_UTF8).startswith(text.head[:64].encode())
    lines = _first_lines(text)
    format = _format(text, lines, fields, settings)
    is_by_line = format == "text" or (format == "jsonl" and lines[0].startswith("{"))
    return list(cuts) if is_plain_utf8 and is_by_line and text.newline == "\n" else []


def saved_class_names(source: Source, schema: Schema, settings: ReadingSettings) -> Sequence[str]:
    """Returns all the classes that the source's first file lists, whether or not a record has them."""
    fields = FieldMap(schema, settings)
    next(read_rows(source.files[0], fields, settings), None)
    return fields.label_names


def read_rows(file: File, fields: FieldMap, settings: ReadingSettings, piece: Piece | None = None) -> Iterator[Row]:
    content = read_bytes(file)
    head = next(content, b"")
    if head.startswith(SIGNATURES):
        return read_arrow(file, head, fields, piece)
    text = _text(file, chain([head], content), settings)
    if file.target:
        return read_pairs(text, _text(file.target, read_bytes(file.target), settings), fields)
    lines = _first_lines(text)
    format = _format(text, lines, fields, settings)
    if piece:
        text.narrow(file, piece)
    if format == "conll":
        if not fields.reads_tags:
            raise UserError("data.format=conll gives words and their tags, and this run reads no tags. Unset it.")
        return read_conll(text, fields)
    if format == "fasttext":
        return read_fasttext(text, fields)
    if format in _PLAIN:
        if not fields.bare:
            needs = " and ".join(column.name for column in fields.required)
            raise UserError(f"data.format={format} finds one text in a record, but this run needs {needs}. Unset it.")
        return _PLAIN[format](text)
    if format == "jsonl":
        return read_jsonl(text)
    if format == "json":
        return read_json(text)
    if settings.format == "auto" and not _looks_tabular(lines, fields):
        refuse_lone_side(file, fields)
    rows = read_csv(text, fields, settings)
    return joined_into_sentences(rows, fields) if fields.reads_tags else rows


def first_rows(
    file: File, fields: FieldMap, settings: ReadingSettings, count: int
) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns those among a file's first rows that have columns, and all their keys in order."""
    rows = [row for _, row in islice(read_rows(file, fields, settings), count) if isinstance(row, dict)]
    return rows, list(dict.fromkeys(key for row in rows for key in row))


def _settle(file: File, fields: FieldMap, settings: ReadingSettings) -> bool:
    """Shows `fields` the file's first row, and tells whether the rest can then be read from anywhere."""
    _, row = next(read_rows(file, fields, settings), (0, None))
    return type(row) is str or (isinstance(row, dict) and not _is_blank(row) and fields.settle(row))


def _first_lines(text: TextStream) -> list[str]:
    return [line.strip() for line in text.head.lstrip().split(text.newline, 20)[:20] if line.strip()] or [""]


def _is_blank(row: dict[str, object]) -> bool:
    for value in row.values():  # noqa: SIM110 (`all` over a generator takes three times as long)
        if value is not None and (type(value) is not str or value.strip()):
            return False
    return True


def _columns(row: object) -> dict[str, object]:
    if isinstance(row, dict):
        return row
    raise row if isinstance(row, BadRecord) else BadRecord(f"{reprlib.repr(row)} is not an object with named fields")


def _text(file: File, content: Iterator[bytes], settings: ReadingSettings) -> TextStream:
    head = next(content, b"")
    for signature, kind in _FOREIGN.items():
        if re.match(signature, head):
            raise UserError(f"{file.name} is {kind}.")
    if file.suffix in ID_SUFFIXES and b"\0" in head and not head.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise UserError(
            f"{file.name} is not text, and has no header or index to say what it is. If it holds bare token ids, add "
            "data.format=uint16 or data.format=uint32. If it is Megatron's or datatrove's, put its index beside it."
        )
    if _is_page(file, head):
        raise UserError(
            f"{file.name} is a web page, such as a server sends to ask for a login or to report an error. Give the "
            "data's direct link, with your credentials. A page that is itself the data needs a name that ends in .html."
        )
    return TextStream(file, chain([head], content), settings.encoding)


def _is_page(file: File, head: bytes) -> bool:
    """Tells whether a file is a web page in place of the data. A corpus of pages, one after another, is not."""
    is_markup = _PAGE.match(head) or (file.media_type == "text/html" and head.lstrip().startswith(b"<"))
    return bool(is_markup) and file.suffix not in (".html", ".htm") and head.lower().count(b"</html>") < 2


def _format(
    text: TextStream, lines: list[str], fields: FieldMap, settings: ReadingSettings
) -> Format | Literal["fasttext"]:
    """Picks the format. `data.format` holds for all files, so `csv` or `tsv` makes no table of one that is JSON."""
    has_columns = is_numbered(fields) or _names_columns(lines[0], fields)
    if settings.format == "auto" and not has_columns and is_fasttext(lines):
        return "fasttext"
    found = _detect(text, lines, fields)
    may_be_conll = settings.format == "auto" and fields.reads_tags and found == "csv"
    if may_be_conll and is_conll(text.suffix, lines) and not any(_names_columns(line, fields) for line in lines[:3]):
        return "conll"
    is_json = found in ("json", "jsonl") and text.suffix in _JSON_SUFFIXES
    return found if settings.format == "auto" or (is_json and settings.format in ("csv", "tsv")) else settings.format


def _detect(text: TextStream, lines: list[str], fields: FieldMap) -> Format:
    """Tells the format by the content, and by the name only where that leaves a choice. `csv` stands for any table."""
    # The last line may be cut short, by the head's end or the file's.
    whole = sum(bool(_OBJECT.match(line)) and (line.endswith("}") or line is lines[-1]) for line in lines)
    if ARCHIVE.match(text.head) or _DOCUMENT.match(text.head):
        return "json"
    if 2 * whole >= len(lines):
        return "jsonl"
    if text.suffix in _JSON_SUFFIXES:
        return "json" if text.suffix == ".json" or lines[0].startswith("[") else "jsonl"
    return "csv" if _is_header(lines[0], fields) or not fields.bare or text.suffix in (".csv", ".tsv") else "text"


def _looks_tabular(lines: list[str], fields: FieldMap) -> bool:
    return 2 * sum("\t" in line for line in lines) > len(lines) or any(_names_columns(line, fields) for line in lines)


def _names_columns(line: str, fields: FieldMap) -> bool:
    return fields.all_in(re.split(r"[,;\t]", line[:4096].replace('"', "")))


def _is_header(line: str, fields: FieldMap) -> bool:
    """Tests for a header more strictly than `_names_columns`, as a sentence with commas has to stay a text."""
    return bool(re.fullmatch(r'"?\w*"?([,;\t]"?\w+"?)+', line)) and fields.all_in(re.findall(r"\w+", line))
