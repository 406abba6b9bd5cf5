#!/usr/bin/env bash
# sbatch examples/slurm_s3.sbatch s3://my-bucket/run [--steps N]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500} WORLD_SIZE=$SLURM_NTASKS

# One task for each rank, so that SLURM's signal reaches the training processes themselves.
srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python "$@"' -- \
    examples/slurm_s3.py --out "$@"
status=$?

if [ "$status" -eq 143 ]; then # stopped by SIGTERM, so there is more to do
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
