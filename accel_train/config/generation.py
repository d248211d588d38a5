"""The `generation.*` settings."""

from accel_train.config.section import PositiveCount, Section


class GenerationSettings(Section):
    max_new_tokens: PositiveCount = 64
