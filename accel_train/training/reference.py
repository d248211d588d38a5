"""Scores examples once with the model that a run began with, so that no second model stays in memory.

The run's folder keeps the values. Where it lacks some, the starting weights are put back into the backend for a while.
"""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from accel_train.config.settings import Settings
from accel_train.console import track
from accel_train.data.corpus import Corpus
from accel_train.data.hashing import Ints
from accel_train.data.sampler import Sampler, split_step
from accel_train.distributed.backend import Backend
from accel_train.distributed.hardware import explaining_oom
from accel_train.distributed.parallelize import open_on_main
from accel_train.errors import UserError
from accel_train.files import fingerprint, write_bytes
from accel_train.models.spec import ModelSpec
from accel_train.plan.dataset import Dataset
from accel_train.plan.memory import MemoryPlanner
from accel_train.plan.plan import Plan
from accel_train.runs.folder import RunFolder, run_of
from accel_train.tasks.base import REFERENCE
from accel_train.training.starting_model import load_starting_weights

Table = NDArray[np.float32]
"""It has a row for each example, which is NaN until that has been scored."""
_EXAMPLES_AT_ONCE = 4096


class Reference:
    """All ranks call each method but `save` together. Leave it as a context manager before the backend is used."""

    def __init__(self, settings: Settings, corpus: Corpus, backend: Backend, *, saved: Path | None) -> None:
        """The backend holds the weights of the folder `saved` or, if there is none, the starting ones."""
        self._settings, self._corpus, self._backend, self._saved = settings, corpus, backend, saved
        self._tables: dict[str, Table] = backend.world.on_main(lambda: _read(run_of(saved)) if saved else {})
        self._memory, self._swaps, self._has_news = MemoryPlanner(settings, backend), ExitStack(), False

    def __enter__(self) -> "Reference":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self._swaps.close()

    def added_to_plan(self, plan: Plan) -> Plan:
        return plan.with_datasets(lambda dataset, stage: self.added_to(dataset, _drawn(plan.sampler, stage, dataset)))

    def added_to(self, dataset: Dataset, wanted: Ints | None = None) -> Dataset:
        """Returns the data set with the values of these examples, by default of all."""
        parts, start = [], 0
        for own in dataset.apart():
            size = len(own.examples)
            indices = np.arange(size) if wanted is None else wanted[(start <= wanted) & (wanted < start + size)] - start
            parts.append(own.parts[0]._replace(reference=self._table(own, indices) if size else None))
            start += size
        return replace(dataset, parts=tuple(parts))

    def save(self, file: Path) -> None:
        if self._has_news or not file.exists():
            np.savez(content := io.BytesIO(), allow_pickle=False, **self._tables)
            write_bytes(file, content.getvalue())

    def _table(self, dataset: Dataset, wanted: Ints) -> Table:
        size, data = len(dataset.examples), dataset.task.data
        key = fingerprint([dataset.cache.folder.name, data.max_length, data.on_too_long, size])
        key = self._backend.world.on_main(lambda: key)
        if key not in self._tables:
            self._tables[key] = dataset.collate(np.zeros(1, np.int64), 0).extras[REFERENCE].repeat(size, axis=0)
        table = self._tables[key]
        missing = wanted[np.isnan(table.reshape(size, -1)[wanted, 0])]
        if len(missing) and self._saved:
            self._swaps.enter_context(self._starting_weights(self._saved))
            self._saved = None
        starts = range(0, len(missing), _EXAMPLES_AT_ONCE)
        scored = (each for at in starts for each in self._scored(dataset, missing[at : at + _EXAMPLES_AT_ONCE]))
        for indices, values in track(scored, f"Scoring the {dataset.split} records with the starting model"):
            table[indices], self._has_news = values, True
        return table

    def _scored(self, dataset: Dataset, indices: Ints) -> Iterator[tuple[Ints, Table]]:
        backend, world, lengths = self._backend, self._backend.world, dataset.examples.lengths(indices)
        for places in split_step(lengths, world.size, self._memory.limit(dataset))[world.rank]:
            batch = dataset.collate(indices[places if len(places) else [lengths.argmin()]], 0)  # else it is a filler
            with backend.evaluating(), explaining_oom(max(1, len(places))):
                values = backend.forward(
                    dataset.task.reference_values, backend.network.load(batch, backend.hardware.device)
                )
            yield from world.gather((indices[places], values.cpu().numpy()[: len(places)]))

    @contextmanager
    def _starting_weights(self, saved: Path) -> Iterator[None]:
        settings, backend = self._settings, self._backend
        trained = backend.world.on_main(lambda: ModelSpec.saved(saved, backend.spec.kind, settings.model))
        try:
            load_starting_weights(settings, backend, trained, run_of(saved), self._corpus)
        except UserError as error:
            reason = "These records have to be scored by the model that the run began with. Put that back in its place."
            raise UserError(reason, *error.problems) from error
        yield
        backend.load(open_on_main(trained, settings, backend.world)[1])


def _drawn(sampler: Sampler, stage: int | None, dataset: Dataset) -> Ints | None:
    """Returns the examples that a stage draws, if the run is too short to draw them all."""
    if stage is None or sampler.epochs >= 1:
        return None
    drawn = [step.indices % len(dataset.examples) for step in sampler.steps() if step.stage == stage]
    return np.unique(np.concatenate([np.empty(0, np.int64), *drawn]))


def _read(run: RunFolder) -> dict[str, Table]:
    with suppress(OSError, ValueError, EOFError, BadZipFile):  # what is missing or damaged is scored again
        if run.exists():
            with np.load(run.reference) as tables:
                return dict(tables)
    return {}
