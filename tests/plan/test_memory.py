from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minirlhf.config import PROJECTIONS, ModelConfig
from minirlhf.errors import UserError
from minirlhf.plan.architecture import Architecture
from minirlhf.plan.host import free_host_memory
from minirlhf.plan.memory import Plan, Planner, Workload, gpu_hardware, lora_parameters

GIB = 2**30
MISTRAL = Architecture(
    "mistral", 32768, 4096, 14336, 32, 32, 8, 128, 1e-5, 1e6, None, (None,) * 32, frozenset(), False, 32768
)
JOB = Workload(
    nf4=True,
    prompt_tokens=512,
    answer_tokens=1024,
    group_size=16,
    decode_rows=64,
    step_samples=16,
    trained_parameters=lora_parameters(MISTRAL, list(PROJECTIONS), 32),
)


def planner(gib, limit=None, **changes):
    hardware = gpu_hardware(ModelConfig(memory_limit=limit), int(gib * GIB))
    return Planner(MISTRAL, replace(JOB, **changes), hardware)


def test_known_sizes():
    assert MISTRAL.parameters == 7_248_023_552
    assert JOB.trained_parameters == 83_886_080
    assert planner(80, nf4=False).estimate(Plan(1))["weights"] == pytest.approx(14.5e9, rel=0.01)
    one, two = (planner(80).estimate(Plan(1, decode_rows=rows))["sampling"] for rows in (17, 18))
    assert two - one == pytest.approx(1024 * 128 * 2**10, rel=0.03)  # a token's keys and values take 128 KiB


def test_a_plan_gives_things_up_only_as_memory_shrinks():
    roomy, tight = planner(80).choose(), planner(10).choose()
    assert (roomy.hold_expanded, roomy.recompute_layers, roomy.decode_rows) == (True, 0, 64)
    assert not tight.hold_expanded
    assert tight.recompute_layers > 0
    assert tight.cache_tokens < roomy.cache_tokens


@given(st.floats(10, 160), st.sampled_from([4, 16, 64, 1024]))
def test_a_plan_fits_whatever_the_group_size(gib, group):
    plans = planner(gib, group_size=group, decode_rows=4 * group, step_samples=group)
    assert plans.peak(plans.choose()) < gib * GIB


def test_held_out_prompts_count_in_the_cache():
    plan = Plan(1, decode_rows=64)
    groups, lone = (planner(80, lone_prompts=count).estimate(plan)["sampling"] for count in (0, 100))
    assert lone - groups == (64 - 4) * 512 * 128 * 2**10


def test_running_out_in_training_first_costs_tokens_and_not_decoding_speed():
    plan = Plan(8192, hold_expanded=True)
    assert planner(80).shrink(plan, sampling=False).hold_expanded
    assert not planner(80).shrink(plan, sampling=True).hold_expanded


def test_memory_limit_caps_the_plan():
    assert planner(80, limit="12GiB").choose() == planner(12).choose()


def test_a_job_that_cannot_fit_is_told_what_to_change():
    with pytest.raises(
        UserError, match=r"needs at least 1\d\.\d GiB.*12\.0 GiB is available.*use_4bit: true"
    ):
        planner(12, nf4=False).choose()
    with pytest.raises(UserError, match="remove gradient_checkpointing: false"):
        planner(12, may_recompute=False).choose()


@pytest.mark.parametrize("sampling", [False, True])
def test_shrinking_never_needs_more_and_ends_in_a_message(sampling):
    plans = planner(80)
    history = [plans.choose()]
    with pytest.raises(UserError, match="even one sample at a time"):
        for _ in range(50):
            history.append(plans.shrink(history[-1], sampling))
    peaks = [*map(plans.peak, history)]
    assert peaks == sorted(peaks, reverse=True)
    assert peaks[-1] < peaks[0] / 2


@pytest.mark.parametrize(
    ("line", "mount", "limit", "used", "cache"),
    [
        ("0::/job/step", "sys/fs/cgroup", "memory.max", "memory.current", "file"),
        (
            "4:memory:/job/step",
            "sys/fs/cgroup/memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_cache",
        ),
    ],
)
def test_a_parent_cgroup_limits_free_memory(tmp_path, line, mount, limit, used, cache):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    write("proc/meminfo", f"MemAvailable: {100 * 2**20} kB")
    assert free_host_memory(tmp_path) == 100 * GIB
    write("proc/self/cgroup", line)
    write(f"{mount}/job/step/{limit}", "max")
    write(f"{mount}/job/{limit}", 8 * GIB)
    write(f"{mount}/job/{used}", 3 * GIB)
    write(f"{mount}/job/memory.stat", f"{cache} {GIB}")
    assert free_host_memory(tmp_path) == 6 * GIB


def test_more_rows_decode_than_would_fit_at_full_length():
    plans = planner(45, decode_rows=512)
    plan = plans.choose()
    assert plans.fits(plan) and plan.cache_tokens < plans.full_cache(plan.decode_rows) / 2
    assert plan.decode_rows > 250


def test_running_out_in_sampling_first_costs_rows_and_not_the_expanded_weights():
    leaner = planner(80).shrink(
        Plan(8192, decode_rows=64, hold_expanded=True, cache_tokens=1000), sampling=True
    )
    assert (leaner.hold_expanded, leaner.decode_rows, leaner.cache_tokens) == (True, 32, 500)


def test_on_a_gpu_later_rollouts_get_the_seats_that_cost_little():
    seats = [
        planner(80, decode_rows=rows, later_rows=2 * rows).choose().decode_rows for rows in (16, 32, 128)
    ]
    assert seats == [48, 64, 128]
    on_gpu = planner(80, decode_rows=16, later_rows=32)
    assert replace(on_gpu, hardware=replace(on_gpu.hardware, gpu=False)).choose().decode_rows == 16


def test_the_cache_shrinks_a_little_to_stay_beside_training():
    plans = planner(44, frozen_parameters=2 * JOB.trained_parameters)
    plan = plans.choose()
    assert plan.keep_cache and plan.decode_rows == 64 and plans.fits(plan)
    assert plans.full_cache(64) // 2 <= plan.cache_tokens < plans.full_cache(64)
    assert plans.shrink(plan, sampling=False) == replace(plan, keep_cache=False)


@pytest.mark.parametrize("gib", [22, 23, 39, 44, 78])
@pytest.mark.parametrize("rows", [16, 64])
def test_the_usual_cards_keep_their_graphs_from_rollout_to_rollout(gib, rows):
    plan = planner(gib, decode_rows=rows, frozen_parameters=2 * JOB.trained_parameters).choose()
    assert (plan.keep_cache, plan.decode_rows, plan.recompute_layers) == (True, rows, 0)
