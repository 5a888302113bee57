"""A policy on disk: as a PEFT adapter, and with its whole state, which is what a run's checkpoint holds."""

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file

from minirlhf import __version__
from minirlhf.data.digests import SEEN_KEY, packed, recorded_in
from minirlhf.data.generation import generation_settings, stops_of
from minirlhf.data.handover import tokenizer_files
from minirlhf.data.hub import model_folder
from minirlhf.data.source import STAGE_FILE, STAGE_VERSION, Source, portable_name
from minirlhf.data.tokenizer import GENERATION_FILE, TOKENIZER_FILES
from minirlhf.errors import UserError
from minirlhf.files import file_digest, read_json, write_atomically
from minirlhf.model.adapter_files import adapter_files
from minirlhf.model.base_marks import BASE_MARKS, base_marks, require_own_base
from minirlhf.model.device import release_memory
from minirlhf.model.forward import ForwardPass
from minirlhf.model.lora import concatenate
from minirlhf.model.routing import Routing
from minirlhf.model.runtime import NOT_FINITE_REMEDY
from minirlhf.model.sample import Sample
from minirlhf.model.tensor_file import safetensors_pieces
from minirlhf.model.weights import Weights
from minirlhf.records import checkpoints
from minirlhf.records.folder import STATUS_FILE, TENSORS, has_adapter

if TYPE_CHECKING:
    from minirlhf.policy_state import PolicyState

OWN_LOOP = "custom"  # the stage of an adapter that the user's own loop has trained
PROBE = list(range(1, 17))  # token ids that every vocabulary has
# What must be the same for one policy's trained vector to mean the same in another.
_SHAPING_KEYS = ("lora_r", "lora_alpha", "lora_target_modules", "trainable_tokens", "continue_adapter")
_OTHERS = {"config.json", STATUS_FILE, STAGE_FILE, *TOKENIZER_FILES}  # a model's, or a run's


def weights_identity(source: Source) -> dict[str, Any]:
    """Returns checksums of the base and the starting adapter, which hold wherever their folders lie.

    Raises if the adapter was trained on other weights.
    """
    weights = Weights(model_folder(source.base), source.shape)
    marks = base_marks(weights, source.shape)
    require_own_base(source, marks)
    return {
        BASE_MARKS: marks,
        "model_name": weights.fingerprint()[:12],
        "sft_model_path": source.adapter and file_digest(model_folder(source.adapter) / TENSORS)[:12],
        "use_4bit": source.nf4,
    }


def is_proven_healthy(policy: "PolicyState") -> bool:
    """Scores a few tokens with the present weights, and raises if that is not finite.

    A step's own checks see only the weights from before its update. Returns False if the pass could not run,
    as after running out of memory: the weights may be sound then.
    """
    tensors = [policy.trainer().adapter.parameters]
    forward = ForwardPass(policy.model, policy.adapters, policy.runtime.plan)  # it does not poll for a stop
    try:
        with torch.no_grad():
            probe = Sample(PROBE[:1], PROBE)
            forward.for_each_batch(
                [(probe,)], lambda _, packed: tensors.append(forward.scores(packed).logprobs)
            )
        is_finite = all(tensor.isfinite().all() for tensor in tensors)
    except (MemoryError, RuntimeError):
        return False
    if not is_finite:
        raise UserError(
            f"the model's log-probs are not finite, so its weights are not saved. {NOT_FINITE_REMEDY}"
        )
    return True


def policy_files(policy: "PolicyState", base: str, notes: dict[str, Any]) -> dict[str, bytes]:
    """Returns a PEFT adapter's files, and minirlhf.json with `notes`. The settings come last."""
    source, device = policy.spec.source, policy.model.device
    notes = notes | {SEEN_KEY: packed(recorded_in(source.inherited) | policy.spec.seen.digests)}
    if device.type == "cpu":  # the copies below take the room that the last step left
        release_memory(device)
    stage: dict[str, Any] = {"format_version": STAGE_VERSION, "minirlhf": __version__}
    stage |= {"stage": OWN_LOOP, "step": policy.steps, BASE_MARKS: policy.weights_identity[BASE_MARKS]}
    stops = stops_of(policy.config)
    stage |= {"use_4bit": source.nf4, **source.handed_on, **policy.format.settings(), **stops, **notes}
    settings = {GENERATION_FILE: generation_settings(source, stops), STAGE_FILE: stage}
    files = {name: json.dumps(values, indent=2).encode() for name, values in settings.items()}
    joined = concatenate(policy.adapters[::-1])
    return files | adapter_files(joined, source.shape, base)


def policy_state(policy: "PolicyState") -> dict[str, Any]:
    """Returns all of a policy's state but its tensors."""
    return {
        "steps": policy.steps,
        "draws": policy.draws,
        "loss_scale": policy.trainer().loss_scale,
        "plans": policy.plans,
        "begun": policy.begun,
    }


def optimizer_file(policy: "PolicyState") -> tuple[str, checkpoints.Content]:
    return checkpoints.OPTIMIZER, safetensors_pieces(policy.trainer().tensors)


def restore(policy: "PolicyState", checkpoint: Path, state: dict[str, Any]) -> None:
    """Puts a checkpoint's tensors, and its `policy_state`, into the policy."""
    trainer, rank = policy.trainer(), policy.processes.rank
    if not checkpoint.exists():
        raise UserError(f"rank {rank} cannot see {checkpoint}. Put output_dir on shared storage.")
    for name, tensor in load_file(checkpoint / checkpoints.OPTIMIZER).items():
        trainer.tensors[name].copy_(tensor)
    trainer.forget_gradient()
    policy.routing = Routing()
    policy.spec.seen.digests |= recorded_in(read_json(checkpoint / STAGE_FILE))
    if trainer.loss_scale and state["loss_scale"]:
        trainer.loss_scale = state["loss_scale"]
    policy.steps, policy.draws = state["steps"], state["draws"]
    policy.plans, policy.begun = state["plans"], state["begun"]
    if rank < len(policy.plans):
        policy.runtime.restore(policy.plans[rank])


def save_adapter(policy: "PolicyState", folder: Path) -> Path:
    _require_ours(policy, folder, is_state=False)
    if policy.processes.is_rank_zero:
        for name, content in _own_files(policy).items():
            write_atomically(folder / name, content)
    policy.processes.gather(None)  # the others may go on to read it
    return folder


def save_state(policy: "PolicyState", folder: Path) -> Path:
    _require_ours(policy, folder, is_state=True)
    if policy.trainer().pending:
        raise UserError("the gradient so far is no part of a saved state. Call optim_step before save_state.")
    policy.routing = Routing()  # a policy that loads this state has none either
    policy.plans = policy.processes.gather(policy.runtime.state())
    if policy.processes.is_rank_zero:
        state = json.dumps({"identity": _identity(policy), "policy": policy_state(policy)}).encode()
        files = [*_own_files(policy).items(), optimizer_file(policy), (checkpoints.STATE, state)]
        folder.parent.mkdir(parents=True, exist_ok=True)
        new, old = (folder.with_name(f".{age}-{folder.name}") for age in ("new", "old"))
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
        checkpoints.write_folder(new, files)
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    policy.processes.gather(None)
    return folder


def load_state(policy: "PolicyState", folder: Path) -> None:
    if fault := checkpoints.fault_of(folder):
        raise UserError(
            f"{folder} is no whole saved state ({fault}). Name what save_state wrote, or a checkpoint-N."
        )
    state = checkpoints.read_state(folder)
    before = state["identity"]
    for key, now in _identity(policy).items():
        if before.get(key, now) != now:
            raise UserError(f"{folder} was saved with {key}: {before[key]!r}, but this policy has {now!r}.")
    restore(policy, folder, state["policy"])


def _identity(policy: "PolicyState") -> dict[str, Any]:
    shaping = {key: getattr(policy.config, key) for key in _SHAPING_KEYS}
    return policy.weights_identity | shaping


def _own_files(policy: "PolicyState") -> dict[str, bytes]:
    is_proven_healthy(policy)
    source = policy.spec.source
    stages = [*source.stages, {"stage": OWN_LOOP, "steps": policy.steps}]
    files = policy_files(policy, portable_name(source.base), {"stages": stages})
    return tokenizer_files(source.tokenizer_folder, policy.format) | files


def _require_ours(policy: "PolicyState", folder: Path, is_state: bool) -> None:
    """A save replaces an earlier save of its own kind, and nothing else."""
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    is_saved = STAGE_FILE in names and read_json(folder / STAGE_FILE).get("stage") == OWN_LOOP
    is_saved = is_saved and STATUS_FILE not in names and (checkpoints.MANIFEST in names) == is_state
    if is_state:
        written = read_json(folder / checkpoints.MANIFEST)["sha256"] if is_saved else None
        is_taken = bool(names if written is None else names - {checkpoints.MANIFEST, *written})
    else:
        is_taken = not is_saved and (has_adapter(folder) or bool(names & _OTHERS))
    if any(policy.processes.gather(is_taken or folder.is_file())):
        raise UserError(
            f"{folder} holds files that this call did not write, and would replace. Choose another."
        )
