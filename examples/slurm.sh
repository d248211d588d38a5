#!/usr/bin/env bash
# A run over several nodes that saves when its time is nearly up or it is pre-empted, and goes back in the queue.
#
#   sbatch examples/slurm.sh recipe=bert_mlm data.train=/shared/corpus/
#
# Run `accel-train prepare` with the same settings first: a signal during data preparation just ends the job.
# Leave out resume=restart, which would hold at every requeue.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@600
set -uo pipefail

# torchrun passes on only the signals listed here; of any other it dies, and orphans its workers.
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1
# How long it then lets them save. Keep it below the notice above, and above a step and a save.
# It needs PyTorch 2.12; with 2.11 the launcher waits 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540

run="runs/job-$SLURM_JOB_ID" # a requeued job keeps its id
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

before=$(accel-train status "$run" 2>/dev/null)

# Each node learns its rank only once srun has started it.
srun bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "$(accel-train launch-config multinode)" \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$first_node" \
    -m accel_train "$@" output_dir="$run"

# The launcher's status does not tell a stop from a failure. A job that failed or got nowhere would only do so again.
after=$(accel-train status "$run") && exit
[[ $after == stopped* && $after != "$before" ]] && scontrol requeue "$SLURM_JOB_ID"
