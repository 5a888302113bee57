# A cluster whose nodes have four GPUs and no internet, with containers. Copy this file and change the values.
# The login node fetches the model. If it has no internet either, make model_name a folder on your machine.
host: login.cluster.example
partition: gpu
cpu_partition: compute        # for --gpus 0
gpu_type: a100
gpu_memory: 39GiB
cpus_per_gpu: 14              # the fair share: a quarter of a node
memory_per_gpu: 250G
time: "12:00:00"
scratch: /scratch/me
modules: [apptainer]
container: /scratch/me/pytorch.sif   # holds Python and minirlhf's dependencies; the code comes with each job
container_runtime: apptainer         # or singularity
binds: [/projects/my-lab]            # besides the scratch folder
