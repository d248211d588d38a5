# A W&B sweep over the rate, the batch size and the warm-up:
#
#   wandb sweep --project accel-train examples/sweep.yaml
#   wandb agent ENTITY/accel-train/SWEEP_ID
#
# As it stands it tunes the demo. For your own data, add data.train=PATH to the command.
method: bayes
run_cap: 20
metric:
  name: eval/loss # with checkpoint.best, a trial's summary holds its best value and not its last
  goal: minimize
parameters:
  optimizer.lr:
    distribution: log_uniform_values
    min: 1.0e-5
    max: 3.0e-3
  train.batch_size:
    values: [16, 32]
  schedule.warmup:
    values: [0, 0.1]
program: accel_train
command:
  - ${env}
  - accelerate
  - launch
  - -m
  - ${program}
  - recipe=text_classification
  - checkpoint.best=eval/loss
  - checkpoint.keep=0
  - train.early_stopping=2
  - ${args}
