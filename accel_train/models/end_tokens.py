"""The tokens at which a model stops, of which a config gives none, one or a list. Reading them needs no torch."""


def end_ids(config: object) -> list[int]:
    return as_list(getattr(config, "eos_token_id", None))


def as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())
