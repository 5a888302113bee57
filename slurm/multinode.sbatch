#!/bin/bash -l
# Training on several nodes, one torchrun each. GPUs, CPUs and memory are per node.
# By hand, from the folder that holds slurm/:  sbatch slurm/multinode.sbatch STAGE config.yaml OUTPUT_DIR [key=value ...]
#SBATCH --job-name=multinode
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=slurm-%j.log

# --- settings ---
# Load modules and activate the environment here. For conda, source BASE/etc/profile.d/conda.sh first.
python=(python)  # or: (apptainer exec --nv --bind /scratch image.sif python)
stage=${1:?name the stage: sft, dpo or grpo}
config=${2:?name the config file}
output_dir=${3:?name the output folder}
overrides=("${@:4}")
save_seconds=300  # as in --signal
max_restarts=100
# --- end of settings ---

# shellcheck source=slurm/job.sh
source slurm/job.sh || exit
run_stage "$stage"
