"""What the keys of TRL, transformers, PEFT, Unsloth and BioRLHF mean here, as plain data.

The recipes of open-r1 and the alignment handbook add some of their own.
"""

from typing import NamedTuple

# The same setting under another name.
SYNONYMS = {
    "base_model": "model_name",
    "model_name_or_path": "model_name",
    "dataset_name": "dataset_path",
    "dataset_config_name": "dataset_config",
    "dataset_prompt_column": "prompt_column",
    "test_split_size": "test_size",
    "per_device_train_batch_size": "batch_size",
    "num_train_epochs": "num_epochs",
    "evaluation_strategy": "eval_strategy",
    "max_seq_length": "max_length",
    "max_new_tokens": "max_completion_length",
    "load_in_4bit": "use_4bit",
    "run_name": "wandb_run_name",
    "target_modules": "lora_target_modules",
    "rpo_alpha": "sft_weight",
    "r": "lora_r",
    "random_state": "seed",
    "use_gradient_checkpointing": "gradient_checkpointing",
    "max_tokens": "max_completion_length",
    "stop": "stop_strings",
    "stop_token_ids": "eos_token_ids",
}

# Values that a peer writes in another way, each with ours.
VALUES: dict[str, tuple[tuple[object, object], ...]] = {
    "scale_rewards": ((True, "group"), (False, "none")),
    "lora_target_modules": (("all", ["all-linear"]),),
    "gradient_checkpointing": (("unsloth", True),),
    "top_k": ((-1, 0),),
    "max_steps": ((-1, None),),
    **dict.fromkeys(("save_strategy", "eval_strategy", "logging_strategy"), ((False, "no"),)),  # YAML 1.1's
}
NESTED = ("generation_kwargs", "vllm_sampling_params", "lr_scheduler_kwargs", "model_init_kwargs")  # of keys
LOGGERS = ("wandb", "tensorboard", "none", "all")  # the values of report_to that are followed

# Keys that choose how a peer computes or logs, not what it learns: ignored, with a notice.
# `*` matches any text.
NO_MEANING = """
    use_vllm vllm_mode vllm_model_impl vllm_enable_* vllm_server_* vllm_group_port vllm_device vllm_dtype
    vllm_gpu_memory_utilization vllm_max_model_len* vllm_tensor_parallel_size vllm_importance_sampling_*
    use_transformers_paged *continuous_batching* cache_implementation use_cache
    eval_packing padding_free pad_to_multiple_of pad_token auto_find_batch_size precompute_ref_*
    use_logits_to_keep use_liger* liger_kernel_config attn_implementation use_flash_attention_2
    torch_compile* torch_empty_cache_steps tf32 activation_* gradient_checkpointing_kwargs *_full_eval
    cast_lm_head_to_fp32 full_determinism bnb_4bit_compute_dtype bnb_4bit_quant_storage trust_remote_code
    use_unsloth unsloth_* fast_inference gpu_memory_utilization max_lora_rank
    dataloader_* dataset_num_proc preprocessing_num_workers *streaming remove_unused_columns label_names
    ddp_b* ddp_find_unused_parameters ddp_static_graph ignore_bias_buffers
    fsdp* deepspeed ds3_gather_for_generation accelerator_config parallelism_config local_rank
    *eval_batch_size eval_delay eval_on_start do_eval
    eval_accumulation_steps eval_do_concat_batches eval_use_gather_object batch_eval_metrics
    prediction_loss_only include_for_metrics
    save_only_model save_on_each_node save_safetensors enable_jit_checkpoint
    overwrite_output_dir restore_callback_states_from_checkpoint
    logging_dir logging_first_step logging_nan_inf_filter
    log_level* log_on_each_node log_multimodal log_unique_prompts num_completions_to_print
    include_num_input_tokens_seen skip_memory_metrics disable_tqdm debug
    wandb_run_group wandb_log_unique_prompts
""".split()  # noqa: SIM905

# These tune a feature that another key switches on, and that key is refused.
NO_MEANING += """
    sapo_* vespo_* ref_model_mixup_alpha ref_model_sync_steps entropy_coef_* entropy_target
    packing_strategy length_column_name greater_is_better project trackio_*
    hub_model_* hub_strategy hub_private_repo hub_always_push hub_revision overwrite_hub_revision
    discopop_tau f_alpha_divergence_coef truncation_mode truncation_side
    cosine_max_len cosine_m*_value_* repetition_n_grams repetition_max_penalty soft_punish_cache
    code_language code_provider code_eval_* ioi_provider parallel_code_exec_per_proc *_router_url
""".split()  # noqa: SIM905

# Keys that would change the result in a way that minirlhf lacks, with the values at which they ask
# for nothing more than it does. Null is always accepted.
NEUTRAL: dict[str, tuple[object, ...]] = {
    # sampling
    "do_sample": (True,),
    "num_beams": (1,),
    "repetition_penalty": (1,),
    **dict.fromkeys(NESTED, ({},)),  # as an object that is no dict
    "include_stop_str_in_output": (True,),
    "num_generations_eval": (1,),
    "steps_per_generation": (),
    "vllm_structured_outputs_regex": (),
    "vllm_guided_decoding_regex": (),
    # losses
    "loss_type": ("nll",),  # in SFT; DPO and GRPO have the key
    "delta": (),
    "multi_objective_aggregation": ("sum_then_normalize",),
    "sync_ref_model": (False,),
    "top_entropy_quantile": (1,),
    "use_adaptive_entropy": (False,),
    "off_policy_mask_threshold": (),
    "loss_weights": ([1],),
    "ld_alpha": (1,),
    "f_divergence_type": ("reverse_kl",),
    "use_weighting": (False,),
    "reference_free": (False,),
    "label_smoothing_factor": (0,),
    "neftune_noise_alpha": (0,),
    "router_aux_loss_coef": (0,),
    # optimizer
    "optim": ("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"),
    "optim_args": (),
    "optim_target_modules": (),
    "average_tokens_across_devices": (True,),
    "num_processes": (1,),
    # model and adapter
    "model_revision": ("main",),
    "dtype": ("auto",),
    "torch_dtype": ("auto",),
    "fp16": (False,),
    "use_cpu": (False,),
    "load_in_8bit": (False,),
    "bnb_4bit_quant_type": ("nf4",),
    "bnb_4bit_use_double_quant": (True,),
    "use_bnb_nested_quant": (True,),
    "use_peft": (True,),
    "full_finetuning": (False,),
    "bias": ("none",),
    "loftq_config": ({},),
    "use_dora": (False,),
    "use_rslora": (False,),
    "lora_task_type": ("CAUSAL_LM",),
    "lora_modules_to_save": ([],),
    "lora_target_parameters": ([],),
    # data
    "tokenizer_name_or_path": (),
    "dataset_kwargs": ({}, {"add_special_tokens": False, "append_concat_token": False}),
    "dataset_text_field": ("text",),  # SFT has the key
    "auto_insert_empty_system_msg": (False,),
    "shuffle_dataset": (True,),
    "packing": (False,),
    "group_by_length": (False,),
    "train_sampling_strategy": ("random",),
    "dataloader_drop_last": (False,),
    "assistant_only_loss": (True,),
    # what is done, and what is saved
    "do_train": (True,),
    "do_predict": (False,),
    "metric_for_best_model": ("loss", "eval_loss", "reward", "eval_reward"),
    "report_to": ("none", []),  # what is left of it beside LOGGERS
    "log_completions_hub_repo": (),
    "wandb_entity": (),
    "resume_from_checkpoint": (True,),
    "ignore_data_skip": (False,),
    "push_to_hub": (False,),
    "push_to_hub_revision": (False,),
    "hub_token": (),
    "callbacks": ([],),
    "benchmarks": ([],),
}


class Taken(NamedTuple):
    note: str  # what happens in its place
    values: tuple[object, ...] = ()  # those that are taken; with none listed, all are


_PRECISION = Taken(
    "bf16 sets the precision, and follows this key unless it is set too.",
    ("bfloat16", "bf16", "float16", "fp16", "float32"),
)
_ADAMW_IN_8_BITS = (
    "adamw_8bit",
    "adamw_bnb_8bit",
    "paged_adamw_8bit",
    "adamw_torch_8bit",
    "adamw_torch_4bit",
)
_NO_UPLOAD = Taken("nothing is uploaded. Upload output_dir afterwards, with `hf upload`.")
_NOT_RUN = Taken("they are not run. `minirlhf eval` compares adapters afterwards.")

# Keys that ask for what minirlhf does anyway, only save memory, or leave the weights as they are.
# They are taken with a notice.
TAKEN = {
    "dtype": _PRECISION,
    "torch_dtype": _PRECISION,
    "fp16": Taken("16-bit compute is bf16 where the GPU has it, and fp16 elsewhere.", (True,)),
    "optim": Taken(
        "the optimizer is AdamW in fp32, as an adapter's state is small.", (*_ADAMW_IN_8_BITS, "adamw_hf")
    ),
    "bnb_4bit_use_double_quant": Taken("NF4 is always double quantised."),
    "use_bnb_nested_quant": Taken("NF4 is always double quantised."),
    "push_to_hub": _NO_UPLOAD,
    "push_to_hub_revision": _NO_UPLOAD,
    "callbacks": _NOT_RUN,
    "benchmarks": _NOT_RUN,
}

# Keys that name or mix a recipe's own data sets. They give way to dataset_path.
MIXTURES = ("dataset_mixer", "dataset_mixture", "dataset_splits", "dataset_configs")

# open-r1's rewards that minirlhf lacks. A config's error lists them with its other problems.
LACKING_REWARDS = """
    code binary_code ioi_code cf_code code_format cosine reasoning_steps repetition_penalty
    soft_overlong_punishment
""".split()  # noqa: SIM905

# What to do instead of a refused key.
ADVICE = {
    "do_sample": "temperature: 0 is greedy.",
    "steps_per_generation": "generation_batch_size sets the completions in a rollout.",
    "loss_weights": "sft_weight adds an SFT term to DPO's loss.",
    "loss_type": "It is a setting of dpo and grpo; SFT has one loss.",
    "optim": "The optimizer is AdamW in fp32; an adapter's state is small.",
    "model_revision": "Download that revision, and give its folder as model_name.",
    "dtype": "bf16: true computes in 16 bits, and bf16: false in 32.",
    "torch_dtype": "bf16: true computes in 16 bits, and bf16: false in 32.",
    "lora_modules_to_save": "To train the embeddings of new tokens, list those in trainable_tokens.",
    "tokenizer_name_or_path": "chat_template_path takes another tokenizer's template.",
    "load_in_8bit": "use_4bit: true saves more memory.",
    "use_cpu": "device: cpu runs on the CPU.",
    "use_peft": "Training is always by LoRA.",
    "use_rslora": "For the same scale, multiply lora_alpha by the square root of lora_r.",
    "assistant_only_loss": "completion_only_loss: false trains on every token.",
    "resume_from_checkpoint": "The same command resumes by itself from output_dir.",
    "packing": "Rows are always packed, but a step is batch_size rows, not packs: raise that to match.",
    "group_by_length": "Rows are packed with no padding, so it would save nothing.",
    "num_processes": "torchrun --nproc-per-node starts several processes.",
    "vllm_sampling_params": "Give its values as keys: top_p, top_k, min_p and stop_strings.",
    "report_to": "Metrics go to metrics.jsonl and TensorBoard, and with wandb to Weights & Biases.",
    "wandb_entity": "Set the environment variable WANDB_ENTITY in its place.",
    "hub_token": "Put the token in the HF_TOKEN environment variable.",
}
