# On-policy distillation of an adapter's behaviour, on one 48 GB GPU. See docs/methods.md.
#   minirlhf distill configs/mistral-7b-distill.yaml --dataset FILE
model_name: mistralai/Mistral-7B-v0.3
sft_model_path: runs/mistral-7b-sft  # the student
# An adapter of the same base costs no second copy of the weights. For a larger model, add
# teacher_use_4bit: true. With no teacher, the student learns from each row's privileged_context.
teacher_model_name_or_path: runs/mistral-7b-grpo
use_4bit: true
dataset_path: data/grpo.jsonl  # prompts alone will do
test_size: 0.1
output_dir: runs/mistral-7b-distill

reward_funcs: [final_number]  # only measures; remove it if the rows have no `answer`

max_prompt_length: 512
max_completion_length: 1024
