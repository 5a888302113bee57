"""What the keys of TRL, transformers, PEFT and BioRLHF mean here. Plain data; `*` matches any text."""

# The same setting under another name.
SYNONYMS = {
    "base_model": "model_name",
    "model_name_or_path": "model_name",
    "dataset_name": "dataset_path",
    "per_device_train_batch_size": "batch_size",
    "num_train_epochs": "num_epochs",
    "max_seq_length": "max_length",
    "max_new_tokens": "max_completion_length",
    "load_in_4bit": "use_4bit",
    "run_name": "wandb_run_name",
    "target_modules": "lora_target_modules",
    "rpo_alpha": "sft_weight",
}

# Keys that leave the result alone: accepted, with a notice.
NO_MEANING = (
    "use_vllm",
    "vllm_*",
    "eval_batch_size",
    "packing",
    "use_liger_kernel",
    "attn_implementation",
    "dataloader_*",
)

# Keys that change the maths in a way that minirlhf lacks, with the values at which they do nothing.
# Null is always accepted.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "repetition_penalty": (1,),
}
