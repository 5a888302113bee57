# Teaches bio-table-sft.yaml's adapter to fetch its evidence with a tool. See "Recipe" in docs/biology.md.
sft_model_path: runs/table/sft
dataset_path: runs/tool/questions/sft.jsonl
output_dir: runs/tool/sft
system_prompt: Be brief.  # in place of SmolLM2's longer one

batch_size: 1
max_steps: 60
learning_rate: 5e-4
warmup_steps: 2
lr_scheduler_type: linear
lora_r: 16
lora_alpha: 32
logging_steps: 5
