"""The world is all the processes of a launch, and passes small messages between them."""

import atexit
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from torch import Tensor

from accel_train.console import plain_console, printable
from accel_train.distributed import launcher
from accel_train.errors import RunError, UserError
from accel_train.urls import redacted

T = TypeVar("T")


def device_type() -> str:
    if launcher.asks("ACCELERATE_USE_CPU"):
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    is_plain = not (launcher.asks("ACCELERATE_USE_DEEPSPEED") or launcher.asks("ACCELERATE_USE_FSDP"))
    return "mps" if torch.backends.mps.is_available() and is_plain and launcher.processes() == 1 else "cpu"


class World:
    """Messages go over a gloo group of their own, which drains no GPU's queue and outwaits any data preparation."""

    def __init__(self) -> None:
        kind = device_type()
        options = launcher.ready_to_connect(on_cpu=kind != "cuda")
        self._cpu_flag, state = options["cpu"], PartialState(**options)
        self.rank, self.size = state.process_index, state.num_processes
        self.device = torch.device("cuda", torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
        if self.size != (expected := launcher.processes()):
            raise RunError(f"The launcher started {expected} processes, and only {self.size} found each other.")
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=30)) if self.size > 1 else None
        self._shares_errors = False
        self._posted: list[list[float]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        # A rank that fails stays connected until it has exited, so its error is printed before the others notice.
        if error is None and dist.is_initialized():
            self.sum([0])
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        AcceleratorState._reset_state(reset_partial_state=True)  # for the next run in this process

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def accelerator(self, **options: Any) -> Accelerator:
        """Precision and compiling are applied inside the model, the same way under every backend."""
        return Accelerator(cpu=self._cpu_flag, mixed_precision="no", dynamo_backend="no", **options)

    def sum(self, values: Sequence[float]) -> list[float]:
        parts, self._posted = [*self._posted, list(values)], []
        if self.size > 1:
            tensor = torch.tensor([value for part in parts for value in part], dtype=torch.float64)
            with self._collective():
                dist.all_reduce(tensor, group=self._group)
            for part, sums in zip(parts, tensor.split([len(part) for part in parts]), strict=True):
                part[:] = sums.tolist()
        return parts[-1]

    def sum_later(self, values: Sequence[float]) -> Callable[[], list[float]]:
        """Returns what gives the sums. The values travel with the next `sum`, or alone if they are wanted first."""
        self._posted.append(part := list(values))

        def result() -> list[float]:
            if any(each is part for each in self._posted):
                self.sum([])
            return part

        return result

    def any(self, flag: bool) -> bool:
        return self.sum([flag])[0] > 0

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, by rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._collective():
                dist.all_gather_object(values, value, group=self._group)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Does `work` on the first rank, and gives every rank its result or its refusal."""
        try:
            outcome: Any = work() if self.is_main else None
        except (UserError, RunError) as error:
            outcome = error
        if isinstance(outcome := self._from_main(outcome), UserError | RunError):
            outcome.is_on_every_rank = True
            raise outcome
        return outcome

    def broadcast(self, stream: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yields the first rank's stream of CPU tensors on every rank. The others' streams are not read."""
        tensors = iter(stream if self.is_main else ())
        while True:
            name, tensor = next(tensors, (None, torch.empty(0)))
            name, shape, dtype = self._from_main((name, tensor.shape, tensor.dtype))
            if name is None:
                return
            if self.size > 1:
                tensor = tensor.contiguous() if self.is_main else torch.empty(shape, dtype=dtype)
                with _peers_alive():
                    dist.broadcast(tensor, 0, group=self._group)
            yield name, tensor

    @contextmanager
    def on_failure(self, recover: Callable[[Exception], object], patience: timedelta | None = None) -> Iterator[None]:
        """If the block raises on any rank, it raises on all, and they first call `recover` together.

        The others learn of it at their next message. A rank that has failed waits `patience` for that, since they may
        be stuck in a backend's collective, and then raises alone.
        """
        self._shares_errors = self.size > 1
        try:
            yield
            with self._collective():
                pass
        except Exception as error:
            in_step = not self._shares_errors
            if not in_step:
                with suppress(RuntimeError):
                    in_step = bool(self._exchange_errors(error, patience))
            if in_step:
                recover(error)
            elif not self.is_main:  # its connections are closed, so the launcher may end it before it has said why
                plain_console(stderr=True).print(printable(self._describe(error)), style="red")
            raise
        finally:
            self._shares_errors = False

    def _from_main(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            with self._collective():
                dist.broadcast_object_list(values, 0, group=self._group)
        return values[0]

    @contextmanager
    def _collective(self) -> Iterator[None]:
        """Surrounds each message. Under `on_failure`, it first asks whether a rank has failed."""
        with _peers_alive():
            if self._shares_errors and (errors := self._exchange_errors(None)):
                raise RunError(errors[0])
            yield

    def _exchange_errors(self, own: Exception | None, patience: timedelta | None = None) -> list[str]:
        count = torch.tensor([int(own is not None)])
        options = dist.AllreduceOptions()
        if patience:  # on the operation, not on the wait: one that is left pending would keep the process from exiting
            options.timeout = patience
        assert self._group is not None
        self._group.allreduce([count], options).wait()
        if not count:
            return []
        self._shares_errors = False
        said = self.gather(own and self._describe(own))
        return [each for each in said if each]

    def _describe(self, error: Exception) -> str:
        return redacted(f"Process {self.rank} failed. {type(error).__name__}: {error}")


@contextmanager
def _peers_alive() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError("Another process of this run has ended. Its own error says why.") from error
