"""The public engine, called as a user's script calls it."""

import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from examples import kto, own_grpo, rejection_sampling
from minirlhf import grpo, sft
from minirlhf.errors import Stopped, UserError
from minirlhf.policy import Policy, Sample
from minirlhf.run import Run
from tests import tiny
from tests.model import plain
from tests.model.plain import some_ids
from tests.run.faults import before, saved, status
from tests.run.test_distributed import LOOPBACK, free_port

ADAPTER = "adapter_model.safetensors"
KEYS = {"lora_r": 4, "bf16": False, "device": "cpu", "max_completion_length": 8}
SAMPLES = [
    Sample(some_ids(20, prompt), some_ids(length, length)) for prompt in (1, 2) for length in (7, 1, 12)
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"), "mistral", eos_token_id=[2, *range(200, 220)])


@pytest.fixture
def policy(base):
    return Policy.load(base, **KEYS)


def nll(samples, logprobs):
    return -torch.cat(logprobs).sum() / 40


def learn(policy, steps=1):
    for _ in range(steps):
        groups = policy.sample(["Why?", "How?"], num_generations=2)
        policy.forward_backward([sample for group in groups for sample in group], nll)
        policy.optim_step(learning_rate=0.01)
    return policy


def gradient(policy):
    return policy.trainer().adapter.gradient.clone()


def weights(folder):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(Path(folder, ADAPTER)).items())])


def test_logprobs_are_the_plain_models_in_the_order_given(base, policy):
    model, samples = plain.load(base), SAMPLES[::-1]
    learn(policy)
    for reference, adapters in ((True, []), (False, policy.adapters)):
        for sample, got in zip(samples, policy.logprobs(samples, reference=reference), strict=True):
            wanted = plain.logprobs(model, sample.prompt_ids, sample.completion_ids, adapters)
            torch.testing.assert_close(got, wanted.detach(), atol=2e-5, rtol=0)


def test_a_sample_is_scored_at_the_temperature_that_drew_it(policy):
    samples = [s for t in (0.5, 1.3, 0) for s in policy.sample(["Hi"], temperature=t, num_generations=2)[0]]
    for sample, scored in zip(samples, policy.logprobs(samples)):
        assert scored.tolist() == pytest.approx(sample.logprobs, abs=1e-4)


def test_calls_draw_afresh_unless_they_name_a_seed(policy):
    def draw(**seed):
        return policy.sample([policy.encode("Hi")], **seed)[0][0].completion_ids

    assert draw() != draw() and draw(seed=3) == draw(seed=3) != draw(seed=4)


@pytest.mark.parametrize("budget", [1, 30])
def test_micro_batches_and_several_calls_add_up_to_one_gradient(base, budget):
    whole, cut = (learn(Policy.load(base, **KEYS, micro_batch_tokens=n)) for n in (10_000, budget))
    whole.trainer().adapter.parameters.copy_(cut.trainer().adapter.parameters)
    loss = whole.forward_backward(SAMPLES, nll)["loss"]
    with torch.no_grad():
        parts = [cut.forward_backward(part, nll)["loss"] for part in (SAMPLES[:2], SAMPLES[2:])]
    assert plain.relative_error(gradient(cut), gradient(whole)) < 1e-5
    assert sum(parts) == pytest.approx(loss) == cut.optim_step()["loss"]


def test_a_tuple_stays_together_and_in_order(base):
    policy, batches = Policy.load(base, **KEYS, micro_batch_tokens=1), []
    pairs = [(SAMPLES[4], SAMPLES[0]), (SAMPLES[2], SAMPLES[1])]

    def loss(samples, logprobs):
        batches.append(tuple(samples))
        assert [len(own) for own in logprobs] == [sample.length for sample in samples]
        return nll(samples, logprobs), {"pairs": 1}

    assert policy.forward_backward(pairs, loss)["pairs"] == 2 and set(batches) == set(pairs)


def test_running_out_of_memory_or_failing_keeps_the_gradient_so_far(base):
    wanted, got = (Policy.load(base, **KEYS, micro_batch_tokens=32) for _ in "ab")

    def run_out():
        raise torch.OutOfMemoryError("CUDA out of memory")

    for each in (wanted, got):
        each.forward_backward(SAMPLES[:2], nll)
    wanted.forward_backward(SAMPLES, nll)
    with before(torch.Tensor, "backward", 2, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        got.forward_backward(SAMPLES, nll)
    with before(torch.Tensor, "backward", 2, run_out):
        got.forward_backward(SAMPLES, nll)
    assert plain.relative_error(gradient(got), gradient(wanted)) < 1e-5


def own_backward(samples, logprobs):
    nll(samples, logprobs).backward(retain_graph=True)
    return nll(samples, logprobs)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda p: p.optim_step(), "Call forward_backward"),
        (lambda p: learn(p).optim_step(), "Call forward_backward"),
        (lambda p: p.optim_step(learning_rate=math.nan), "finite number"),
        (lambda p: p.forward_backward(SAMPLES, lambda s, lp: nll(s, lp).detach()), "no gradient"),
        (
            lambda p: p.forward_backward(SAMPLES, lambda s, lp: torch.ones((), requires_grad=True)),
            "no gradient",
        ),
        (lambda p: p.forward_backward(SAMPLES, lambda s, lp: nll(s, lp).item()), "one number"),
        (lambda p: p.forward_backward(SAMPLES, lambda s, lp: torch.cat(lp)), "one number"),
        (
            lambda p: p.forward_backward(SAMPLES, lambda s, lp: (nll(s, lp), {"x": torch.cat(lp)})),
            "single numbers",
        ),
        (lambda p: p.forward_backward(SAMPLES, own_backward), "ran a backward pass"),
        (lambda p: p.forward_backward(SAMPLES, lambda s, lp: p.sample(["Hi"])), "may call only"),
        (lambda p: p.forward_backward([SAMPLES], nll), "Flatten the groups"),
        (lambda p: p.logprobs([Sample([1], [10**6])]), "outside the model's vocabulary"),
        (lambda p: p.logprobs([Sample([], [5])]), "prompt_ids that are empty"),
        (lambda p: p.logprobs([Sample([1], "text")]), "not a list of ints"),
        (lambda p: p.logprobs([Sample([1], [5, 6], mask=[True])]), "one entry for each"),
        (lambda p: p.sample(p.encode("Hi")), r"sample\(\[prompt\]\)"),
        (lambda p: p.sample(["Hi"], lora_r=2), "fixed once"),
        (lambda p: p.sample(["Hi"], temprature=2), "Did you mean 'temperature'"),
        (lambda p: p.sample(["Hi"], seed=[1, 2]), "2 numbers for 1 prompts"),
        (lambda p: next(Run(p, "unused", max_steps=1).steps()), "must be opened"),
    ],
)
def test_misuse_gets_a_clear_error(policy, misuse, words):
    with pytest.raises(UserError, match=words):
        misuse(policy)


def test_the_reference_may_be_asked_for_inside_the_loss(policy):
    def loss(samples, logprobs):
        return (torch.cat(logprobs) - torch.cat(policy.logprobs(samples, reference=True))).square().sum()

    assert policy.forward_backward(SAMPLES, loss)["loss"] < 1e-8
    assert learn(policy).forward_backward(SAMPLES, loss)["loss"] > 1e-3


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


def test_tools_may_be_given_to_one_call(policy):
    prompt = policy.encode("Hi")
    ((sample,),) = policy.sample([prompt], tools=[add])
    assert "Adds." in policy.format.tokenizer.decode(sample.prompt_ids) and sample.episode.transcript.messages
    with pytest.raises(UserError, match="give its text or chat"):
        policy.sample([list(prompt)], tools=[add])


def test_a_saved_state_goes_on_exactly(base, policy, tmp_path):
    for _ in range(2):  # the second replaces the first
        learn(policy).save_state(tmp_path / "state")
    resumed = Policy.load(base, **KEYS)
    resumed.load_state(tmp_path / "state")
    folders = [learn(each, 2).save(tmp_path / name) for each, name in ((policy, "a"), (resumed, "b"))]
    assert torch.equal(*map(weights, folders))
    with pytest.raises(UserError, match="was saved with lora_r: 4"):
        Policy.load(base, **KEYS | {"lora_r": 2}).load_state(tmp_path / "state")


def test_a_save_replaces_nothing_but_its_own(base, policy, tmp_path):
    theirs = tiny.write_adapter(tmp_path / "theirs", base)
    for save, folder in ((policy.save, theirs), (policy.save, base), (policy.save_state, tmp_path)):
        with pytest.raises(UserError, match="did not write"):
            save(folder)


def test_adapters_share_one_base_and_load_as_they_were_saved(base, policy, tmp_path):
    folder = learn(policy).save(tmp_path / "mine")
    wanted = torch.cat(policy.logprobs(SAMPLES))
    for other in (Policy.load(folder, **KEYS), policy.with_adapter(folder)):
        torch.testing.assert_close(torch.cat(other.logprobs(SAMPLES)), wanted)
    bare = policy.with_adapter(None)
    assert bare.model is policy.model
    torch.testing.assert_close(bare.logprobs(SAMPLES), policy.logprobs(SAMPLES, reference=True))


@pytest.mark.parametrize(("continued", "ranks"), [(False, [4, 8, 12]), (True, [4, 4, 4])])
def test_continue_adapter_keeps_the_rank_from_round_to_round(base, tmp_path, continued, ranks):
    start, found, losses = base, [], []
    for number in range(3):
        keys = {
            "lora_r": 4,
            "bf16": False,
            "max_steps": 2,
            "learning_rate": 0.01,
            "continue_adapter": continued,
        }
        config = sft.SFTConfig(model_name=start, output_dir=tmp_path / str(number), **keys)
        start = sft.train(config, [{"prompt": "Hi", "completion": "Hello"}])
        found.append(json.loads((start / "adapter_config.json").read_text())["r"])
        losses += [line["loss"] for line in tiny.read_lines(start / "metrics.jsonl")]
    assert found == ranks and losses[0] > losses[2] > losses[4]


def test_a_continued_adapter_is_its_own_reference(base, tmp_path):
    folder = tiny.write_adapter(tmp_path / "start", base)
    policy = Policy.load(folder, continue_adapter=True, bf16=False)
    at_first = policy.logprobs(SAMPLES)
    policy.forward_backward(SAMPLES, nll)
    torch.testing.assert_close(policy.trained_logprobs(), at_first)
    policy.optim_step(0.01)
    torch.testing.assert_close(policy.logprobs(SAMPLES, reference=True), at_first)


def loop(base, folder, stop_in=None, when="before", **keys):
    policy = Policy.load(base, **KEYS)

    def stop(step, now):
        if (step, now) == (stop_in, when):
            signal.raise_signal(signal.SIGTERM)
            policy.logprobs(SAMPLES)

    def evaluate():
        return {"reward": policy.sample(["Hi"])[0][0].length}

    with Run(policy, folder, max_steps=4, **keys) as run:
        for step in run.steps(evaluate):
            replay = run.state.setdefault("replay", [])
            replay += policy.sample([run.batch(["A?", "B?", "C?"], 1)[0]], num_generations=2)[0]
            stop(step, "before")
            policy.forward_backward(replay, nll)
            run.log(policy.optim_step(0.01), kept=len(replay))
            stop(step, "after")
    return policy


@pytest.mark.parametrize(("when", "steps_saved"), [("before", 2), ("after", 3)])
def test_a_run_resumes_any_loop_exactly_with_its_state(base, tmp_path, when, steps_saved):
    whole = loop(base, tmp_path / "whole")
    with pytest.raises(Stopped):
        loop(base, tmp_path / "broken", 2, when, eval_steps=1)
    assert saved(tmp_path / "broken") == [steps_saved]
    loop(base, tmp_path / "broken")
    assert torch.equal(weights(tmp_path / "broken"), weights(tmp_path / "whole"))
    assert [line["kept"] for line in tiny.read_lines(tmp_path / "broken/metrics.jsonl")] == [2, 4, 6, 8]
    again = loop(base, tmp_path / "whole")  # it has finished, and hands its weights to the policy
    assert torch.equal(again.trainer().adapter.parameters, whole.trainer().adapter.parameters)
    with pytest.raises(UserError, match="holds a different run"):
        loop(base, tmp_path / "whole", settings={"beta": 0.2})


def test_leaving_the_loop_finishes_the_run(policy, tmp_path):
    with Run(policy, tmp_path, max_steps=9) as run:
        for step in run.steps():
            learn(policy)
            if step == 1:
                break
    assert (status(tmp_path)["status"], status(tmp_path)["step"]) == ("finished", 2)
    assert Policy.load(tmp_path).logprobs(SAMPLES[:1])[0].shape == (7,)


def test_a_state_that_cannot_be_saved_fails_in_the_first_step(policy, tmp_path):
    with (
        pytest.raises(UserError, match=r"run\.state holds a Tensor"),
        Run(policy, tmp_path, max_steps=9) as run,
    ):
        for _ in run.steps():
            run.state["x"] = torch.ones(1)


def test_the_example_loop_gives_the_adapter_of_grpo(base, tmp_path):
    own = own_grpo.main(base, tmp_path / "own", 3, **KEYS)
    sizes = {"batch_size": own_grpo.PROMPTS * own_grpo.GROUP, "num_generations": own_grpo.GROUP}
    config = grpo.GRPOConfig(model_name=base, output_dir=tmp_path / "ours", max_steps=3, **sizes | KEYS)

    def reward(completions, **_):
        return [own_grpo.brevity(text) for text in completions]

    ours = grpo.train(config, [{"prompt": question} for question in own_grpo.QUESTIONS], [reward])
    assert (weights(own) - weights(ours)).abs().max() < 1e-6


def test_the_kto_example_learns(base, tmp_path):
    lines = tiny.read_lines(kto.main(base, tmp_path, 8, **KEYS, learning_rate=0.003) / "metrics.jsonl")
    assert lines[0]["loss"] == pytest.approx(0.5, abs=1e-4) and lines[-1]["loss"] < 0.45


def test_the_rejection_sampling_example_learns(base, tmp_path):
    rewards = rejection_sampling.main(base, tmp_path, 6, **KEYS, learning_rate=0.02)
    assert rewards[-1] > rewards[0] + 0.03 and (tmp_path / ADAPTER).exists()


@pytest.mark.parametrize("example", [own_grpo, kto, rejection_sampling])
def test_the_examples_are_short(example):
    assert Path(example.__file__).read_text().count("\n") < 80


UNDER_TORCHRUN = """
import os, sys
from examples import own_grpo
from minirlhf.errors import UserError
from minirlhf.policy import Policy, Sample

own_grpo.main(sys.argv[1], sys.argv[2], 2, **{keys})
try:
    Policy.load(sys.argv[1]).logprobs([Sample([1], [5 + int(os.environ["RANK"])])])
except UserError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_users_loop_runs_under_torchrun(base, tmp_path):
    (tmp_path / "loop.py").write_text(UNDER_TORCHRUN.format(keys=KEYS))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", tmp_path / "loop.py", base, tmp_path / "two"]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the processes were given different samples") == 2
    alone = own_grpo.main(base, tmp_path / "one", 2, **KEYS)
    assert (weights(tmp_path / "two") - weights(alone)).abs().max() < 1e-5
