"""Fast, exact and resumable training of Transformers models, on Hugging Face Accelerate.

The public names are those below, and those of `accel_train.plugin`. The other modules may change in any release.
"""

from typing import TYPE_CHECKING

from accel_train.errors import RunError, UserError

__version__ = "0.1.0"
__all__ = ["Run", "RunError", "UserError", "train"]

if TYPE_CHECKING:
    from accel_train.api import Run, train
else:  # every import of a module here passes through this one, so it stays quick

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from accel_train import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
