# A whole model in each process. Give --num_processes; with no GPU they run on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
