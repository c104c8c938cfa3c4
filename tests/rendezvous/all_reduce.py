"""A torchrun script that knows nothing of elastic_gpt."""

import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, total = dist.get_rank(), torch.tensor(dist.get_rank())
dist.all_reduce(total)
line = f"rank {rank} of {dist.get_world_size()} summed {total} through {os.environ['MASTER_ADDR']}"
os.write(1, f"{line}\n".encode())  # in one piece, beside other workers
dist.destroy_process_group()
