# Teaches SmolLM2 to read the evidence in its prompt. See "Recipe" in docs/biology.md.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_path: runs/table/questions/sft.jsonl
output_dir: runs/table/sft
prompt_template: "{prompt}\n\n"  # the chat template would add a quarter to the tokens

batch_size: 2
max_steps: 240
learning_rate: 1e-3
warmup_steps: 4
lr_scheduler_type: linear
lora_r: 16
lora_alpha: 32
logging_steps: 10
