# DDP over several nodes. On each, give --num_machines, --machine_rank and --main_process_ip; --num_processes is the total.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
