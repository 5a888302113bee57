#!/bin/bash -l
# Evaluation on one GPU. It has no checkpoints, so it must fit into its time limit.
# By hand, from the folder that holds slurm/:  sbatch slurm/eval.sbatch config.yaml OUTPUT_DIR [key=value ...]
#SBATCH --job-name=eval
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=slurm-%j.log

# --- settings ---
# Load modules and activate the environment here. For conda, source BASE/etc/profile.d/conda.sh first.
python=(python)  # or: (apptainer exec --nv --bind /scratch image.sif python)
config=${1:?name the config file}
output_dir=${2:?name the output folder}
overrides=("${@:3}")
save_seconds=30
max_restarts=100
# --- end of settings ---

# shellcheck source=slurm/job.sh
source slurm/job.sh || exit
run_stage eval
