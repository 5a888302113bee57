#!/bin/bash -l
# Distillation on one node. It saves and requeues itself before the time limit.
# By hand, from the folder that holds slurm/:  sbatch slurm/distill.sbatch config.yaml OUTPUT_DIR [key=value ...]
#SBATCH --job-name=distill
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=slurm-%j.log

# --- settings ---
# Load modules and activate the environment here. For conda, source BASE/etc/profile.d/conda.sh first.
python=(python)  # or: (apptainer exec --nv --bind /scratch image.sif python)
config=${1:?name the config file}
output_dir=${2:?name the output folder}
overrides=("${@:3}")
save_seconds=300  # as in --signal
max_restarts=100
# --- end of settings ---

# shellcheck source=slurm/job.sh
source slurm/job.sh || exit
run_stage distill
