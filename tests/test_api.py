"""What has been released keeps working, and the pages that describe it stay true.

Add to the pins here freely. Changing or removing one breaks somebody's config or script.
"""

import dataclasses
import importlib
import inspect
import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from minirlhf import config, errors, gui
from minirlhf.__main__ import COMMANDS, dispatch
from minirlhf.config.loading import load_config, make_config
from minirlhf.config.synonyms import NEUTRAL, NO_MEANING, SYNONYMS

DOCS = Path(__file__).resolve().parents[1] / "docs"
MODULES = {
    "sft": ("SFTConfig", "train(config, rows=None)"),
    "dpo": ("DPOConfig", "train(config, rows=None)"),
    "grpo": ("GRPOConfig", "train(config, rows=None, rewards=None)"),
    "distill": ("DistillConfig", "train(config, rows=None, rewards=None)"),
    "eval": ("EvalConfig", "evaluate(config, rows=None, rewards=None)"),
    "generate": ("GenerateConfig", "generate(config, rows=None)"),
    "export": ("ExportConfig", "export(config)"),
}
CLASSES = {command: getattr(config, name) for command, (name, _) in MODULES.items()}
SUBCOMMANDS = {
    "bio": "questions score",
    "gui": "show export",
    "slurm": "templates setup advise submit status logs cancel pull shell",
    "cloud lambda": "list launch run status attach ssh terminate",
    "cloud azure": "setup quota run status logs pull cancel teardown",
}
# Commands: their released keys, each with its default. docs/api.md must list these and all later ones.
KEYS = {
    "sft dpo grpo eval generate export": """
        model_name="" prompt_template=null
    """,
    "sft dpo grpo eval generate": """
        sft_model_path=null use_4bit=null bf16=null device="auto" kernels="auto" memory_limit=null
        use_chat_template=null system_prompt=null seed=42 dataset_path=null prompt_column="prompt"
        min_pixels=null max_pixels=null
    """,
    "sft grpo eval": """
        episodes_path=null use_som=null
    """,
    "sft dpo grpo eval": """
        eval_dataset_path=null test_size=0.0
    """,
    "dpo grpo eval generate": """
        max_prompt_length=null
    """,
    "sft dpo grpo": """
        output_dir="runs/latest"
        lora_r=32 lora_alpha=64.0 lora_dropout=0.0
        lora_target_modules=["q_proj","k_proj","v_proj","o_proj","gate_proj","up_proj","down_proj"]
        gradient_accumulation_steps=1 num_epochs=1.0 max_steps=null lr_scheduler_type="cosine"
        warmup_ratio=0.0 warmup_steps=0 weight_decay=0.0 adam_beta1=0.9 adam_beta2=0.999 adam_epsilon=1e-08
        max_grad_norm=1.0 gradient_checkpointing=null micro_batch_tokens=null logging_steps=1 eval_steps=0
        save_steps=500 save_minutes=30.0 save_total_limit=3 use_wandb=false wandb_project="minirlhf"
        wandb_run_name=null
    """,
    "grpo eval generate": """
        max_completion_length=512 top_p=1.0 top_k=0 stop_strings=[] eos_token_ids=[]
    """,
    "sft dpo": """
        max_length=null batch_size=8
    """,
    "dpo grpo": """
        disable_dropout=true
    """,
    "grpo generate": """
        temperature=1.0
    """,
    "grpo eval": """
        reward_funcs=[] reward_weights=null reward_timeout=600.0 answer_column="answer" reward_pattern=null
        reward_target_length=null active_verifiers=null verifier_weights=null use_multi_reward=false
        fgsea_dir=null pathway_db="hallmark" hold_out_tissues=null
    """,
    "eval generate": """
        num_generations=1
    """,
    "sft": """
        disable_dropout=false learning_rate=0.0001 response_template=null completion_only_loss=true
    """,
    "dpo": """
        learning_rate=null beta=0.1 loss_type="sigmoid" label_smoothing=0.0 sft_weight=0.0
    """,
    "distill": """
        teacher_model_name_or_path=null teacher_use_4bit=null beta=1.0 batch_size=16 num_generations=1
    """,
    "grpo": """
        num_generations=8 learning_rate=null batch_size=null generation_batch_size=null
        num_iterations=1 loss_type="dapo"
        beta=0.0 use_bias_correction_kl=false epsilon=0.2 epsilon_high=null
        importance_sampling_level="token" scale_rewards="group" mask_truncated_completions=false
        use_sampler_logprobs=false eval_temperature=0.0 log_completions=true
    """,
    "eval": """
        temperature=0.0 adapters=[] include_base=true correct_threshold=null bootstrap_samples=2000
        output_dir="runs/eval"
    """,
    "generate": """
        prompt=null output_path=null
    """,
    "export": """
        sft_model_path="" output_dir="" dtype=null merge_into="auto" max_shard_size="2GiB"
    """,
}
STAGES = ("sft", "dpo", "grpo")


def defaults(cls):
    fields = dataclasses.fields(cls)
    return {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    plain = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return f"{function.__name__}{plain}"


def assert_extends(call, released):
    """A later release may add arguments after the released ones, each with a default."""
    assert call.startswith(released.removesuffix(")"))
    added = call[len(released) - 1 : -1].split(", ")[1:]
    assert all(argument.startswith("*") or "=" in argument for argument in added)


def table(page, *header):
    """The rows, as lists of cells, of the page's table with that header."""
    text = (DOCS / page).read_text(encoding="utf-8").split(f"\n| {' | '.join(header)} |\n")[1]
    return [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in text.split("\n\n")[0].splitlines()[1:]
    ]


def quoted(cell):
    return re.findall("`([^`]+)`", cell)


@pytest.mark.parametrize("command", MODULES)
def test_python_names_and_signatures(command):
    module, (cls, call) = importlib.import_module(f"minirlhf.{command}"), MODULES[command]
    function = call.partition("(")[0]
    assert {cls, function} <= set(module.__all__) and getattr(module, cls) is CLASSES[command]
    call, released = signature(getattr(module, function)), call
    assert_extends(call, released)
    rows = table("api.md", "Module", "Config class", "Function", "Returns")
    assert [f"`minirlhf.{command}`", f"`{cls}`", f"`{call}`"] in [row[:3] for row in rows]


def test_other_names_and_exit_codes():
    for name, _ in table("api.md", "Name", "Is"):
        module, _, attribute = name.strip("`").rpartition(".")
        assert hasattr(importlib.import_module(module), attribute)
    bio = importlib.import_module("minirlhf.bio.task")
    for function, released in {
        bio.build_questions: "build_questions(fgsea_dir, pathway_db='hallmark', hold_out=None, seed=42)",
        bio.Verifiers: "Verifiers(active=None, weights=None)",
        bio.Verifiers.score: "score(self, row, completion)",
    }.items():
        assert_extends(signature(function), released)
    assert gui.__all__ == ["Action", "Episode", "Step", "load_episodes", "write_parquet"]
    assert (errors.EXIT_ERROR, errors.EXIT_STOPPED, errors.EXIT_INTERRUPTED) == (2, 75, 130)


def test_commands():
    pinned = {*MODULES, "quickstart", "check", "bio", "gui", "slurm", "cloud", "doctor"}
    assert (
        pinned <= set(COMMANDS) == {row[0].strip("`") for row in table("api.md", "Command", "Does", "Page")}
    )


@pytest.mark.parametrize("command", SUBCOMMANDS)
def test_subcommands(command, capsys):
    for name in SUBCOMMANDS[command].split():
        with pytest.raises(SystemExit) as stop:
            dispatch([*command.split(), name, "--help"])
        assert stop.value.code == 0 and f"{command} {name}" in capsys.readouterr().out


def test_short_flags_and_other_spellings():
    short = load_config(config.SFTConfig, "--model m --adapter a --dataset d --output o --epochs 2".split())  # noqa: SIM905
    paths = {"model_name": "m", "sft_model_path": "a", "dataset_path": "d", "output_dir": "o"}
    assert short == config.SFTConfig(**paths, num_epochs=2)
    assert load_config(config.GenerateConfig, ["--output", "o"]).output_path == "o"
    pinned = """
        base_model=model_name model_name_or_path=model_name dataset_name=dataset_path
        test_split_size=test_size per_device_train_batch_size=batch_size num_train_epochs=num_epochs
        max_seq_length=max_length max_new_tokens=max_completion_length load_in_4bit=use_4bit
        run_name=wandb_run_name target_modules=lora_target_modules rpo_alpha=sft_weight
    """
    assert dict(pair.split("=") for pair in pinned.split()).items() <= SYNONYMS.items()


@pytest.mark.parametrize("command", CLASSES)
def test_every_key_and_default(command):
    pairs = [pair.split("=") for who, text in KEYS.items() if command in who.split() for pair in text.split()]
    assert {key: json.loads(value) for key, value in pairs}.items() <= defaults(CLASSES[command]).items()
    rows = table("api.md", "Commands", "Keys")
    listed = {key for who, keys in rows if command in who.split(", ") for key in quoted(keys)}
    assert listed == set(defaults(CLASSES[command]))


@pytest.mark.parametrize("stage", STAGES)
def test_the_page_for_trl_users_has_every_key_and_default(stage):
    trl = pytest.importorskip("trl")
    assert f"TRL {trl.__version__}:" in (DOCS / "from-trl.md").read_text(encoding="utf-8")
    theirs = defaults(getattr(trl, MODULES[stage][0])) | defaults(trl.ModelConfig)
    ours = defaults(CLASSES[stage])

    def rows(*header):
        return [row[1:] for row in table("from-trl.md", "Stage", *header) if row[0] in ("all", stage)]

    def value(cell):
        return json.loads(cell.strip("`"))

    renamed = {old.strip("`"): new.strip("`") for old, new in table("from-trl.md", "TRL", "minirlhf")}
    assert renamed.items() <= SYNONYMS.items()
    same, different, fixed = set(), {}, {}
    for written, default in theirs.items():
        key = renamed.get(written, written)
        if key in ours:
            if make_config(CLASSES[stage], {written: default}) != CLASSES[stage]() or (
                default is None and ours[key] not in (None, "")
            ):
                different[key] = (default, ours[key])
            elif written not in renamed:
                same.add(key)
        elif key in NEUTRAL:
            if default is not None and default not in NEUTRAL[key]:
                fixed[key] = default
        else:
            assert any(fnmatchcase(key, pattern) for pattern in NO_MEANING), f"{key} has no place"
    assert same == {key for (keys,) in rows("Keys") for key in quoted(keys)}
    listed = rows("Key", "TRL", "minirlhf", "Note")
    assert different == {key.strip("`"): (value(old), value(new)) for key, old, new, _ in listed}
    assert fixed == {key.strip("`"): value(old) for key, old, _ in rows("Key", "TRL", "Here")}
