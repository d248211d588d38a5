# PyTorch's FSDP2 shards the optimizer's state, the gradients and the weights, a layer at a time.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
