import json
from contextlib import suppress
from fnmatch import fnmatchcase

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from minirlhf.config import DPOConfig, EvalConfig, GenerateConfig, GRPOConfig, SFTConfig
from minirlhf.config.arguments import COMMANDS, split_files
from minirlhf.config.loading import dump_config, load_config, make_config, read_settings
from minirlhf.config.synonyms import ADVICE, NEUTRAL, NO_MEANING, SYNONYMS
from minirlhf.config.types import field_types
from minirlhf.errors import UserError
from tests.saved_forms import SAVED_FORMS, save


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, *argv, cls=GRPOConfig, name="c.yaml", **options):
        save(tmp_path, name, content)
        return load_config(cls, [name, *argv], **options)

    return load


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("configs")


@pytest.mark.parametrize("form", SAVED_FORMS)
@pytest.mark.parametrize(
    "text",
    [
        "learning_rate: 5e-7\nsystem_prompt: µ🧬  # why\nreward_funcs:\n  - length\n",
        "```yaml\n---\nLearning-Rate: 5e-7\nsystem_prompt: 'µ🧬'\nreward_funcs: length\n```\n",
        '{\n\t"learning_rate": 5e-7,\n\t"system_prompt": "µ\\ud83e\\uddec",\n\t"reward_funcs": ["length"]\n}',
        '// why\n{"learning_rate": 5e-7, "system_prompt": "µ\\ud83e\\uddec",\n"reward_funcs": ["length"],}',
    ],
)
def test_a_config_reads_alike_however_it_was_saved(load, form, text):
    expected = GRPOConfig(learning_rate=5e-7, system_prompt="µ🧬", reward_funcs=["length"])
    assert load(SAVED_FORMS[form](text)) == expected


@pytest.mark.parametrize("typed", ["12:00:00", "007", "no", "1e3", "1.10", "2024-01-02", "0x10", ".inf"])
def test_text_stays_as_it_was_typed(load, typed):
    assert load(f"wandb_run_name: {typed}").wandb_run_name == typed
    assert load("seed: 1", f"wandb_run_name={typed}").wandb_run_name == typed


def test_numbers_mean_what_was_typed(load):
    config = load("learning_rate: 5e-7\nseed: 010\nmax_steps: 1_000\nuse_4bit: no\nbeta: &b .1\nepsilon: *b")
    assert (config.learning_rate, config.seed, config.max_steps) == (5e-7, 10, 1000)
    assert (config.use_4bit, config.beta, config.epsilon) == (False, 0.1, 0.1)
    assert load('{"wandb_run_name": 1.10}').wandb_run_name == "1.10"


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ([], {}),
        (["lora_r=4", "--lora-alpha", "8", "--top-p=0.5"], {"lora_r": 4, "lora_alpha": 8, "top_p": 0.5}),
        (
            ["--model", "m", "--dataset=d", "--output", "o"],
            {"model_name": "m", "dataset_path": "d", "output_dir": "o"},
        ),
        (["--epochs", "2", "--adapter", "a"], {"num_epochs": 2, "sft_model_path": "a"}),
        (["--use-4bit", "seed=1", "--bf16", "false"], {"use_4bit": True, "seed": 1, "bf16": False}),
        (["--max_steps", "-1", "--use_vllm", "seed=1"], {"seed": 1}),
        (["--system_prompt", "x=1, [y]: \\n"], {"system_prompt": "x=1, [y]: \\n"}),
        (["prompt_template={prompt}\\nA:"], {"prompt_template": "{prompt}\nA:"}),
        (["reward_funcs=[a.py:f, length]"], {"reward_funcs": ["a.py:f", "length"]}),
        (
            ["reward_funcs=a, b", "reward_weights=1,.5"],
            {"reward_funcs": ["a", "b"], "reward_weights": [1, 0.5]},
        ),
        (["eos_token_ids=2", "reward_funcs=[]"], {"eos_token_ids": [2]}),
        (["stop_strings=\\n\\n, Q:"], {"stop_strings": ["\n\n", " Q:"]}),
        (['stop_strings=["[INST]", ",", \\n]'], {"stop_strings": ["[INST]", ",", "\n"]}),
        (["stop_strings=[/INST]"], {"stop_strings": ["[/INST]"]}),
        (["verifier_weights=V1=1,V4=2"], {"verifier_weights": {"V1": 1, "V4": 2}}),
        (["verifier_weights={V1: 1}"], {"verifier_weights": {"V1": 1}}),
        (["sft_model_path=None", "max_steps=None"], {}),
    ],
)
def test_command_line(argv, expected):
    assert load_config(GRPOConfig, argv) == GRPOConfig(**expected)


def test_overrides_win_over_either_spelling_and_null_unsets(load):
    text = "num_train_epochs: 5\nlora_r: 4\nsft_model_path: a\nseed: 3"
    config = load(text, "--epochs=2", "lora_r=null", "sft_model_path=null", "save_total_limit=null")
    assert config == GRPOConfig(num_epochs=2, seed=3, save_total_limit=None)
    assert load_config(GRPOConfig, ["seed=9", "--config", "c.yaml"]).seed == 9


def test_the_command_line_is_not_overruled_by_a_stronger_key_in_the_file(load):
    assert load("max_steps: 9", "--epochs", "2") == GRPOConfig(num_epochs=2)
    assert load("warmup_steps: 9", "warmup_ratio=0.1") == GRPOConfig(warmup_ratio=0.1)


def test_a_backslash_that_yaml_keeps_gets_a_warning(load, capsys):
    assert load("prompt_template: '{prompt}\\nA:'").prompt_template == "{prompt}\\nA:"
    assert "backslash and an n" in capsys.readouterr().err


def test_a_flag_takes_a_list_of_words_as_in_trl(load, tmp_path):
    expected = GRPOConfig(lora_target_modules=["q_proj", "v_proj"], seed=1, reward_weights=[1, -0.5])
    words = ["--reward_weights", "1", "-0.5", "--lora_target_modules", "q_proj", "v_proj"]
    assert load("seed: 1", *words) == load_config(GRPOConfig, [*words, "c.yaml"]) == expected
    assert load_config(GRPOConfig, [*words, "seed=1"]) == expected
    files, keys = split_files([*words, str(tmp_path), "--seed", "1"])
    assert (files, load_config(GRPOConfig, keys)) == ([str(tmp_path)], expected)


def test_short_flags_follow_the_class():
    assert load_config(GenerateConfig, ["--output", "o.jsonl"]).output_path == "o.jsonl"
    config = load_config(EvalConfig, ["--adapters", "sft=a,rl=b"])
    assert (config.adapters, config.sft_model_path) == ({"sft": "a", "rl": "b"}, None)


def test_help_lists_keys_defaults_and_meanings(capsys):
    with pytest.raises(SystemExit) as caught:
        load_config(GRPOConfig, ["missing.yaml", "--help"], usage="usage: try it")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert caught.value.code == 0
    assert {"usage: try it", "--model sets model_name", "top_k 0 0 keeps every token"} <= set(lines)


BOMB = "a0: &a0 [x, x, x, x, x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(30)
)
DEEP_ALIASES = "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} {'[' * 60}*a{i}{']' * 60}\n" for i in range(20))


@pytest.mark.parametrize(
    ("text", "argv", "message"),
    [
        (
            "seed: 1\nlearnin_rate: 1",
            [],
            "c.yaml line 2: unknown key 'learnin_rate'. Did you mean 'learning_rate'",
        ),
        ("seed: 1\n\nlora_r: big", [], "c.yaml line 3: lora_r must be a whole number"),
        ("seed: 1\ntop_p: 2", [], "c.yaml line 2: top_p must be at most 1, but is 2"),
        ("top_p: 0", [], "top_p must be above 0"),
        ("lora_dropout: 1", [], "lora_dropout must be below 1"),
        ("eos_token_ids: [2, -1]", [], "eos_token_ids must be 0 or more"),
        ("save_steps: -1", [], "save_steps must be a count, or a share"),
        ("num_train_epochs: x", [], r"line 1 \(num_train_epochs\): num_epochs must be"),
        ("lora_r: 4", ["lora_r=0"], "command line: lora_r must be above 0"),
        ("max_length: 9", [], "a setting of sft, dpo"),
        ("training:\n  seed: 1", [], "A config is flat"),
        ("seed: 1\nbeta: 0\nseed: 1", [], "line 3: seed is already set on line 1"),
        ('{"seed": 1,\n"x": {"seed": 1},\n"seed": 2}', [], "line 3: seed is already set on line 1"),
        ('{"verifier_weights": {"beta": 1},\n"beta": -1}', [], "line 2: beta must be 0 or more"),
        ("model_name: a\nbase_model: b", [], r"line 2 \(base_model\): model_name is set twice.*line 1"),
        ("seed: 1", ["beta=1", "beta=2"], "beta is set twice"),
        ("seed: 1", ["--lora_r"], "--lora_r needs a value"),
        ("seed: 1", ["--output", "--bf16"], "--output needs a value"),
        ("seed: 1", ["beta", "0.1"], "'beta' is neither key=value nor a flag"),
        ("prompt_template: {prompt}", [], "Put it in quotes"),
        ("prompt_template: ### Q: {prompt}", [], "line 1: YAML reads the # in prompt_template as a comment"),
        ("prompt_template: Q {prompt} ### A", [], "as a comment"),
        ("seed: 1\nsystem_prompt: Rule: be brief", [], "line 2: not valid YAML"),
        ("seed:\xa01\nbeta: 0", [], "no-break spaces"),
        ("seed=1", [], "holds no settings.*a colon"),
        ("# nothing", [], "holds no settings"),
        ("seed: 1\n---\nseed: 2", [], "second YAML document"),
        ("seed: !!python/name:math.pi ''", [], "tag .* is not supported"),
        ("seed: &a [*a]", [], "nested over 64"),
        ("repetition_penalty: 1.1", [], "line 1: repetition_penalty asks for .* set it to 1"),
        ("steps_per_generation: 4", [], "generation_batch_size sets"),
        pytest.param(BOMB, [], "over 10,000 values", id="alias bomb"),
        pytest.param(DEEP_ALIASES, [], "nested over 64", id="deep aliases"),
        pytest.param("seed: " + "[" * 100_000, [], "nested over 64", id="deep"),
        pytest.param("#" * 300_000, [], "over the limit", id="large"),
    ],
)
def test_errors_name_the_place_and_the_cause(load, text, argv, message):
    with pytest.raises(UserError, match=message):
        load(text, *argv)


def test_broken_json_is_explained_as_json(load):
    with pytest.raises(UserError, match="line 3: not valid JSON"):
        load('{\n"seed": 1\n"beta": 0}', name="c.json")


def test_a_token_is_not_repeated_in_the_message(load):
    with pytest.raises(UserError, match="HF_TOKEN") as caught:
        load("hub_token: made-up-secret")
    assert "made-up-secret" not in str(caught.value)


def test_a_trl_config_means_the_same_here(load, capsys):
    trl = {
        "model_name_or_path": "m",
        "per_device_train_batch_size": 2,
        "num_train_epochs": 3,
        "num_epochs": 3.0,
        "load_in_4bit": True,
        "run_name": "r",
        "target_modules": "all-linear",
        "max_new_tokens": 9,
        "scale_rewards": False,
        "warmup_steps": 0.1,
        "report_to": ["wandb"],
        "repetition_penalty": 1.0,
        "min_p": None,
        "use_vllm": True,
        "vllm_mode": "colocate",
    }
    expected = GRPOConfig(
        model_name="m",
        batch_size=2,
        num_epochs=3,
        use_4bit=True,
        wandb_run_name="r",
        max_completion_length=9,
        scale_rewards="none",
        warmup_ratio=0.1,
        use_wandb=True,
    )
    assert load(yaml.safe_dump(trl)) == expected
    assert capsys.readouterr().err == "Ignored, with no meaning in minirlhf: use_vllm, vllm_mode.\n"
    assert load(json.dumps(trl)) == make_config(GRPOConfig, trl) == expected
    assert load("scale_rewards: true\nwarmup_steps: 1") == GRPOConfig(scale_rewards="group", warmup_steps=1)


def test_the_peer_tables_hide_none_of_our_keys():
    ours = {key for cls in COMMANDS for key in field_types(cls)}
    assert set(SYNONYMS.values()) <= ours
    assert not ours & set(SYNONYMS)
    assert set(ADVICE) <= set(NEUTRAL)
    assert [key for key in ours if any(fnmatchcase(key, pattern) for pattern in NO_MEANING)] == []


def test_another_commands_keys_are_announced_once(load, capsys):
    config = load("beta: 0.1\ntop_k: 5\noutput_dir: run", cls=GenerateConfig, also=(GRPOConfig,))
    assert config == GenerateConfig(top_k=5)
    assert capsys.readouterr().err == "Not used by this command: beta, output_dir.\n"


def test_settings_can_be_read_before_the_class_is_chosen(tmp_path):
    found = read_settings([save(tmp_path, "c.yaml", "base_model: m\nbeta: x"), "--output", "o"])
    assert found == {"model_name": "m", "beta": "x", "output_dir": "o"}
    with pytest.raises(UserError, match="line 2: beta"):
        make_config(DPOConfig, found)
    assert make_config(DPOConfig, {**found, "beta": 0.5}).beta == 0.5


def test_inputs_come_from_the_working_directory_else_from_beside_the_config(load, tmp_path, capsys):
    (tmp_path / "job").mkdir()
    for name in ("job/train.csv", "job/test.csv", "test.csv", "job/r.py", "job/length", "job/out"):
        save(tmp_path, name, "")
    text = "dataset_path: train.csv\neval_dataset_path: test.csv\n"
    text += "reward_funcs: [r.py:f, length]\noutput_dir: out"
    config = load(text, name="job/c.yaml")
    assert (config.dataset_path, config.eval_dataset_path) == ("job/train.csv", "test.csv")
    assert (config.reward_funcs, config.output_dir) == (["job/r.py:f", "length"], "out")
    assert capsys.readouterr().err.count("beside the config file") == 2
    assert load(text, "dataset_path=train.csv", name="job/c.yaml").dataset_path == "train.csv"


def test_biorlhf_configs_load_as_they_are(shared):
    paths = sorted((shared / "biorlhf").glob("grpo_*.json"))
    assert paths
    jobs = [(SFTConfig, shared / "biorlhf/sft.json"), (DPOConfig, shared / "biorlhf/dpo.json")]
    for cls, path in jobs + [(GRPOConfig, path) for path in paths]:
        config = load_config(cls, [str(path)])
        for key, value in json.loads(path.read_text()).items():
            if key not in ("use_vllm", "eval_batch_size", "dataset_path"):
                assert getattr(config, SYNONYMS.get(key, key)) == value


TEXT = st.text() | st.sampled_from(
    ["null", "None", "~", "no", "007", "5e-7", "a\\nb", "[a]", "# a", "```", "a\r\n"]
)


@given(text=TEXT, stops=st.lists(TEXT.filter(bool), max_size=3), rate=st.floats(0, 1e300))
@pytest.mark.slow
def test_a_dumped_config_loads_back_equal(folder, text, stops, rate):
    config = GRPOConfig(
        system_prompt=text,
        prompt_template="{prompt}" + text,
        stop_strings=stops,
        learning_rate=rate,
        verifier_weights={text: rate},
        save_total_limit=None,
    )
    assert load_config(GRPOConfig, [save(folder, "c.yaml", dump_config(config))]) == config


KEYS = st.sampled_from(sorted({*field_types(GRPOConfig), *SYNONYMS, "optim", "report_to", "config"}))
PIECES = [
    *"[]{}:,\"'#&*!|>-?%\\~=\n\t \0",
    "a",
    "1",
    "-1",
    "0.5",
    "1e999",
    "null",
    "true",
    ": ",
    "\\ud83e",
    "\\U9999FFFF",
]
SCRAPS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | SCRAPS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(SCRAPS, inner, max_size=3),
    max_leaves=4,
)
CONFIG_FILES = st.one_of(
    st.binary(max_size=40),
    SCRAPS,
    st.lists(st.tuples(KEYS, SCRAPS).map(": ".join), max_size=3).map("\n".join),
    st.dictionaries(KEYS, JSON, max_size=2).map(json.dumps),
)


@settings(max_examples=400)
@given(CONFIG_FILES)
def test_any_file_gives_a_config_or_a_message(folder, content):
    path = save(folder, "c.yaml", content)
    with suppress(UserError):
        config = load_config(GRPOConfig, [path])
        assert isinstance(config.lora_r, int)


@settings(max_examples=400)
@given(st.lists(st.tuples(KEYS, SCRAPS).map("=".join) | KEYS.map("--{}".format) | SCRAPS, max_size=3))
def test_any_command_line_gives_a_config_or_a_message(argv):
    with suppress(UserError):
        config = load_config(GRPOConfig, [word for word in argv if word != "-h"])
        assert isinstance(config.learning_rate, float | None) and isinstance(config.beta, float)
