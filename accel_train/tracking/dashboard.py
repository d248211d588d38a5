"""Creates a W&B workspace that is laid out for this package's metrics."""

from typing import Any

from accel_train.errors import RunError, UserError
from accel_train.tracking.wandb import AXIS, SAMPLES, require_login


def workspace_spec(project: str) -> dict[str, Any]:
    """Returns what `create_workspace` would send, without using the network."""
    return _workspace("", project)._to_model().spec.model_dump(mode="json", by_alias=True, exclude_none=True)


def create_workspace(entity: str | None, project: str) -> str:
    """Saves the workspace as a new view of the project, and returns its URL."""
    import wandb

    if wandb.setup().settings.mode != "online":
        raise UserError("W&B is offline or disabled here. Set WANDB_MODE=online, or add --print to see the workspace.")
    require_login(otherwise="add --print to see the workspace")
    try:
        return _workspace(entity or wandb.Api().default_entity, project).save().url
    except Exception as error:  # the two libraries share no type of error
        raise RunError(f"W&B did not save the workspace of the project {project}: {error}") from error


def _workspace(entity: str, project: str) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    def curves(title: str, *metrics: str, **options: Any) -> Any:
        return panels.LinePlot(title=title, x=AXIS, y=list(metrics), **options)

    sections = {
        "Loss, validation and samples": [
            curves("Loss", "train/loss", "eval/loss"),
            curves("Perplexity", "eval/perplexity", log_y=True),
            curves("Bits per byte", "eval/bits_per_byte"),
            curves("Validation scores", metric_regex="^eval/(accuracy|f1.*|rouge(1|2|L|Lsum)|exact_match)$"),
            curves("Validation loss by source", metric_regex="^eval/.+/loss$"),
            panels.WeavePanelSummaryTable(table_name=SAMPLES),
        ],
        "Speed and memory": [
            curves("Tokens a second", "perf/tokens_per_second"),
            curves("Seconds a step", "perf/step_seconds"),
            curves("Share of peak arithmetic", "perf/mfu"),
            curves("Share of time waiting for data", "perf/data_wait_share"),
            curves("Peak memory, MB", "perf/peak_memory_mb"),
        ],
        "Optimizer health": [
            curves("Learning rate", "train/lr"),
            curves("Gradient norm, before clipping", "train/grad_norm", log_y=True),
            curves("Loss scale, in fp16", "train/loss_scale", log_y=True),
            curves("Skipped steps, in fp16", "train/skipped_steps"),
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="accel-train",
        settings=workspaces.WorkspaceSettings(x_axis=AXIS),
        sections=[workspaces.Section(name=name, panels=each, is_open=True) for name, each in sections.items()],
    )
