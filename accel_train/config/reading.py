"""The `data.*` settings that decide which records a file holds."""

from typing import Literal

import webencodings
from pydantic import Field, field_validator

from accel_train.config.section import Section

Format = Literal["text", "paragraph", "file", "tsv", "csv", "jsonl", "json"]


class ReadingSettings(Section):
    format: Literal["auto"] | Format = "auto"
    """`text` is a record a line, as against a `paragraph` or a `file`. `tsv` has no quoting; `csv` has."""
    encoding: str = "utf-8"
    """The encoding of files that have no byte-order mark, such as `shift_jis` or `windows-1252`."""
    header: bool | None = None
    """Whether CSV and TSV files name their columns; by default, if the names are the expected ones."""
    on_bad_record: Literal["stop", "skip"] = "stop"
    """`skip` leaves out each record that cannot be read or that the task cannot use, and counts it."""
    text_field: str | None = None
    """The column of the text: a name, a path such as `tweet.full_text`, or with no header a number from 1. Of `a,b`,
    each file uses the first that it has. The same goes for the settings below."""
    text_pair_field: str | None = None
    """The column of the second text, where pairs are classified."""
    source_field: str | None = None
    """The column of the input."""
    target_field: str | None = None
    """The column of the output."""
    messages_field: str | None = None
    """The column of a chat's messages."""
    label_field: str | None = None
    """The column of the label."""
    group_field: str | None = None
    """Records that agree in this column (a patient, say) fall on the same side of the validation split."""
    ignore_columns: list[str] = Field(default=[])
    """Columns that are left unread, although the task would use them or stop at them."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, label: str) -> str:
        encoding = webencodings.lookup(label)
        if encoding is None:
            raise ValueError("use a name that browsers know, such as utf-8, utf-16le, windows-1252, shift_jis or gbk")
        return encoding.name
