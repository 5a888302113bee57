"""Brings the state.json of an earlier format up to today's."""

from typing import Any

State = dict[str, Any]


def migrated(state: State) -> State:
    if "policy" in state:
        return state
    return _from_format_2(_from_format_1(state) if "loop" in state else state)


def _from_format_1(state: State) -> State:
    """Format 1 kept the rollout and the reference log-probs under "loop", and had other names in it."""
    state = dict(state)
    loop = state.pop("loop")
    state["reference"] = loop.get("reference", {})
    if old := loop.get("rollout"):
        state["rollout"] = {
            "number": old["number"],
            "experiences": old["episodes"],
            "metrics": old["figures"],
        }
    return state


def _from_format_2(state: State) -> State:
    """Format 2 had the policy's state, GRPO's and DPO's beside the run's own."""
    kept = ("identity", "step_size", "rollout_size", "step", "recorded", "seconds", "window", "log_sizes")
    counts = {"trained_tokens": state["tokens"]}
    if state["rollout_size"]:
        counts = {name: state.get(name, 0) for name in ("decode_steps", "prefill_tokens")}
        counts["completion_tokens"] = state["tokens"]
    loop: State = {"reference": state["reference"]} if state["reference"] else {}
    begun = {}
    if rollout := state.get("rollout"):
        samples = [{"minirlhf.Sample": _sample(experience)} for experience in rollout["experiences"]]
        loop["rollout"] = {"number": rollout["number"], "samples": samples, "metrics": rollout["metrics"]}
        for key, row in state.get("begun", {}).items():
            age = rollout["number"] + 1 - row["rollout"]
            begun[key] = {
                "prompt": None,
                "completion": row["completion"],
                "conversation": row["conversation"],
            }
            begun[key]["age"] = age
    plans = [{"plan": plan, "inputs": state["plan_inputs"], "work": None} for plan in state["plans"]]
    policy = {
        "steps": state["step"],
        "draws": 0,
        "loss_scale": state["loss_scale"],
        "plans": plans,
        "begun": begun,
    }
    return {key: state[key] for key in kept} | {"counts": counts, "policy": policy, "state": loop}


def _sample(experience: State) -> State:
    return {
        "prompt_ids": experience["prompt"],
        "completion_ids": experience["answers"][0],
        "logprobs": experience["sampled"],
        "mask": experience["scored"],
        "where": experience["where"],
        "info": {key: experience[key] for key in ("reward", "advantage", "counted", "old", "reference")},
    }
