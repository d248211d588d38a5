"""The `data.*` settings that decide which records a file holds."""

from typing import Literal

from accel_train.config.section import Section


class ReadingSettings(Section):
    format: Literal["auto"] = "auto"
    encoding: str = "utf-8"
    header: bool | None = None
    on_bad_record: Literal["stop", "skip"] = "stop"
    text_field: str | None = None
    text_pair_field: str | None = None
    source_field: str | None = None
    target_field: str | None = None
    label_field: str | None = None
    group_field: str | None = None
