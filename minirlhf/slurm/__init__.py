"""Runs jobs on a Slurm cluster, from a laptop or its login node. No torch."""
