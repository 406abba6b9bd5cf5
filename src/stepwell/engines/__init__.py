"""What runs the model: one process, DDP, FSDP2 or DeepSpeed, by itself or under Accelerate."""
