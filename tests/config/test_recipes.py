"""Configs in the style of TRL, open-r1 and the alignment handbook, in files and in Python."""

import dataclasses

import pytest

from minirlhf.config import PROJECTIONS, DPOConfig, ExportConfig, GRPOConfig, SFTConfig
from minirlhf.config.loading import load_config
from minirlhf.errors import UserError
from tests.saved_forms import save

RECIPE = """
model_name_or_path: lab/big
model_revision: main
torch_dtype: bfloat16
use_peft: true
chat_template: "{% for m in messages %}{{ m.content }}{% endfor %}"
dataset_mixture:
  datasets: [{id: lab/chats, weight: 1.0}]
dataset_prompt_column: problem
eos_token: <|end|>
optim: paged_adamw_8bit
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.2}
push_to_hub: true
use_liger: true
dataset_kwargs: {add_special_tokens: false, append_concat_token: false}
lora_target_modules: all
"""


def load(tmp_path, text, *argv, cls=SFTConfig):
    return load_config(cls, [save(tmp_path, "c.yaml", text), *argv])


def test_a_recipe_needs_only_its_model_and_data_and_lists_what_is_not_followed(tmp_path, capsys):
    config = load(tmp_path, RECIPE, "--model", "m", "--dataset", "d.jsonl")
    assert (config.bf16, config.prompt_column, config.min_lr_rate) == (True, "problem", 0.2)
    said = capsys.readouterr().err
    assert all(f"  {key}: " in said for key in ("torch_dtype", "dataset_mixture", "optim", "push_to_hub"))
    with pytest.raises(UserError, match="dataset_mixture is not read"):
        load(tmp_path, RECIPE)


def test_the_schedule_with_a_floor_is_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = SFTConfig(
        learning_rate=1, warmup_steps=2, lr_scheduler_type="cosine_with_min_lr", min_lr_rate=0.2
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = transformers.get_scheduler("cosine_with_min_lr", optimizer, 2, 9, {"min_lr_rate": 0.2})
    assert [config.scheduled(1, step, 9) for step in range(9)] == pytest.approx(
        [*map(theirs.lr_lambdas[0], range(9))]
    )


def test_all_problems_come_in_one_message(tmp_path):
    text = "lora_r: big\nlerning_rate: 1\nuse_dora: true\ntest_size: 2\nseed: -1\nchat_template: llama3\n"
    with pytest.raises(UserError, match="has 6 problems") as caught:
        load(tmp_path, text)
    lines = str(caught.value).splitlines()[1:]
    for number, (line, written) in enumerate(zip(lines, text.splitlines(), strict=True), 1):
        assert f"line {number}: " in line and written.partition(":")[0] in line


def test_the_rewards_that_we_lack_are_listed_with_the_other_problems(tmp_path):
    text = "reward_funcs: [format, code, cosine]\ncosine_max_len: 9\ncode_language: cpp\nuse_dora: true\n"
    with pytest.raises(UserError, match=r"has 2 problems.\n.*lacks open-r1's code, cosine.*\n.*use_dora"):
        load(tmp_path, text, cls=GRPOConfig)


@pytest.mark.parametrize(
    "text",
    [
        "reward_pattern: Total #### [0-9]+",
        "stop_strings: ###",
        "stop_strings:\n  - END\n  - ## Next",
        "system_prompt: You are agent #7",
    ],
)
def test_text_that_yaml_takes_for_a_comment_is_refused(tmp_path, text):
    with pytest.raises(UserError, match=r"as a comment.*quotes"):
        load(tmp_path, text, cls=GRPOConfig)


def test_ordinary_comments_are_dropped(tmp_path):
    text = "reward_pattern: yes  # what counts\nstop_strings:  # one\n  - '###'  ## quoted\nseed: 3 ## lucky"
    assert load(tmp_path, text, cls=GRPOConfig) == GRPOConfig(
        reward_pattern="yes", stop_strings=["###"], seed=3
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"do_train": False},
        {"packing": True},
        {"load_in_8bit": True},
        {"group_by_length": True},
        {"train_sampling_strategy": "sequential"},
        {"dataloader_drop_last": True},
        {"average_tokens_across_devices": False},
        {"metric_for_best_model": "accuracy"},
        {"report_to": ["wandb", "mlflow"]},
        {"full_finetuning": True},
        {"bias": "all"},
        {"vllm_sampling_params": object()},
        {"vllm_sampling_params": {"presence_penalty": 1.5}},
        {"generation_kwargs": {"repetition_penalty": 1.1}},
        {"model_init_kwargs": {"rope_theta": 1e6}},
        {"vllm_some_later_key": 1},
    ],
)
def test_a_key_that_would_change_the_result_is_never_ignored(keys):
    with pytest.raises(UserError, match=r"asks for something|unknown key"):
        GRPOConfig(**keys)


def test_unsloths_keys_are_followed():
    sampling = {"min_p": 0.1, "top_k": -1, "stop": ["</s>"], "include_stop_str_in_output": True, "seed": 3407}
    theirs = GRPOConfig(
        r=8,
        random_state=3407,
        use_gradient_checkpointing="unsloth",
        fast_inference=True,
        unsloth_num_chunks=-1,
        vllm_sampling_params=sampling,
        optim="adamw_8bit",
        report_to="none",
    )
    assert theirs == GRPOConfig(
        lora_r=8, seed=3407, gradient_checkpointing=True, min_p=0.1, stop_strings=["</s>"]
    )


def test_the_classes_take_trls_spellings(capsys):
    config = GRPOConfig(
        model_name_or_path="m", per_device_train_batch_size=4, target_modules="all-linear", use_vllm=True
    )
    assert config == GRPOConfig(model_name="m", batch_size=4, lora_target_modules=list(PROJECTIONS))
    assert "use_vllm" in capsys.readouterr().err
    assert DPOConfig(warmup_steps=0.1, dtype="bfloat16") == DPOConfig(warmup_ratio=0.1, bf16=True)
    assert ExportConfig(sft_model_path="a", output_dir="o", dtype="float16").dtype == "float16"
    assert dataclasses.replace(config, seed=1).batch_size == 4
    assert dataclasses.replace(config, per_device_train_batch_size=2).batch_size == 2
    with pytest.raises(UserError, match="num_epochs is set twice"):
        SFTConfig(num_train_epochs=2, num_epochs=3)
    with pytest.raises(UserError, match="use_dora asks for"):
        SFTConfig(use_dora=True)
    with pytest.raises(UserError, match=r"'lerning_rate'. Did you mean 'learning_rate'"):
        SFTConfig(lerning_rate=1)
    with pytest.raises(UserError, match=r"'max_length'. It is a setting of sft, dpo"):
        GRPOConfig(max_seq_length=2048, per_device_train_batch_size=1)


@pytest.mark.parametrize(
    "key", ["batch_size", "gradient_accumulation_steps", "num_generations", "generation_batch_size"]
)
def test_an_absurd_size_is_refused(key):
    with pytest.raises(UserError, match=f"{key} must be at most"):
        load_config(GRPOConfig, [f"{key}=1e8"])


def test_the_way_to_train_new_tokens_is_named():
    with pytest.raises(UserError, match="trainable_tokens"):
        SFTConfig(lora_target_modules=["q_proj", "embed_tokens"])
    with pytest.raises(UserError, match="trainable_tokens"):
        SFTConfig(lora_modules_to_save=["embed_tokens"])
