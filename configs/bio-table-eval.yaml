# Scores the adapters of bio-table-sft.yaml and bio-table-grpo.yaml on the held-out tissues.
adapters: {sft: runs/table/sft, grpo: runs/table/grpo}
include_base: false
dataset_path: runs/table/questions/train.jsonl  # for the blind policy that looks up training labels
eval_dataset_path: runs/table/questions/heldout.jsonl
output_dir: runs/table/eval
max_completion_length: 96
