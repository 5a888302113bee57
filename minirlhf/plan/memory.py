"""The memory plan: how much work to do at once, from the model's shape, the lengths and the free memory.

No choice made here changes a gradient. In order, a plan gives up: tokens beyond the micro-batch
size at which speed levels off, expanded NF4 weights, kept activations, CUDA graphs that are kept from
one rollout to the next, and rows decoded at once.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, takewhile

from minirlhf.config import PROJECTIONS, ModelConfig, parse_bytes
from minirlhf.config.policy import EXPERT_STACKS
from minirlhf.errors import UserError
from minirlhf.plan import layer_memory
from minirlhf.plan.architecture import FUSED, Architecture

MIB = 2**20
NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)  # four bits, an 8-bit scale a block, an fp32 scale for 256 of those
HEAP_GAPS = 1.5  # measured: under malloc, short-lived tensors leave gaps between the saved ones
USUAL_SHARE = 1 / 3  # of max_completion_length that the live rows hold on average, as a cautious guess
FREE_TOKENS = 64  # on a GPU, a decoding step for this many costs little more than a step for one
MOST_DRAFTS = 4  # a row's, when drafting is left to itself
HEADROOM = 0.92  # the share of the budget that a plan may use; allocators leave gaps


@dataclass(frozen=True)
class Hardware:
    gpu: bool
    budget: int  # bytes that this process may hold in all
    value_bytes: int  # 2 or 4
    overhead: int  # held before any weight: the interpreter and libraries, or the CUDA context
    gaps: float = HEAP_GAPS  # the memory that short-lived tensors take, as a multiple of their size
    nf4_bytes: float = NF4_BYTES  # of a weight in NF4, with its share of the scales
    expands: bool = True  # a product for many tokens needs its weights expanded to `value_bytes` first
    formulas: bool = False  # PyTorch's formulas run in place of fused kernels, and keep more
    fp16: bool = False  # in which the vision tower could overflow, so it runs in fp32


def gpu_hardware(config: ModelConfig, memory: int) -> Hardware:
    """A GPU with this many bytes free, of which the CUDA context and libraries take about a GiB."""
    value_bytes = 4 if config.bf16 is False else 2
    formulas = config.kernels == "formula"
    return Hardware(True, capped(config, memory), value_bytes, 1024 * MIB, gaps=1, formulas=formulas)


def capped(config: ModelConfig, memory: int) -> int:
    return min(memory, parse_bytes(config.memory_limit)) if config.memory_limit else memory


@dataclass(frozen=True)
class Workload:
    nf4: bool
    prompt_tokens: int  # the longest prompt
    answer_tokens: int  # the longest answer, or DPO pair of answers
    group_size: int = 1
    decode_rows: int = 0  # completions that are there to be sampled together
    lone_prompts: int = 0  # held out, and so sampled once each
    step_samples: int = 0  # in an optimizer step; 0 without training
    row_tokens: int | None = None  # the longest prompt and answer of any one row, where that is known
    trained_parameters: int = 0
    trains_experts: bool = False
    frozen_parameters: int = 0  # of adapters that are only applied
    micro_batch_tokens: int | None = None  # the user's choice
    may_recompute: bool = True
    image_tokens: int = 0  # of the largest image
    later_rows: int = 0  # of the next rollouts, which overlap_rollouts may begin early
    other_weights: int = 0  # of a teacher, judges and reward models that do not share the policy's
    other_nf4_weights: int = 0
    other_values: int = 0  # of their adapters and their passes


@dataclass(frozen=True)
class Plan:
    micro_batch_tokens: int
    recompute_layers: int = 0
    decode_rows: int = 1
    hold_expanded: bool = False  # keep a 16-bit copy of NF4 weights instead of expanding at each use
    logit_chunk: int = 256  # tokens whose logits exist at once
    recompute_prompts: bool = False  # a large group's prompt keeps only its keys while its answers take turns
    cache_tokens: int = 0  # the most that the cache may hold; 0 is what the rows take at full length
    keep_cache: bool = False  # with its CUDA graphs, while the model trains
    cuda_graphs: bool = True  # this and the next are the user's choice
    share_prefixes: bool = True


def lora_parameters(shape: Architecture, targets: Collection[str], rank: int) -> int:
    sizes = shape.modules(targets).values()
    return rank * sum(math.prod(experts) * (outputs + inputs) for *experts, outputs, inputs in sizes)


@dataclass(frozen=True)
class Planner:
    shape: Architecture
    work: Workload
    hardware: Hardware

    def estimate(self, plan: Plan) -> dict[str, int]:
        """Returns the bytes for each use. Sampling and training take turns, so only the larger counts."""
        work, hardware = self.work, self.hardware
        expands = work.nf4 and hardware.expands and not plan.hold_expanded
        stored = 2 if self.shape.bf16_weights and not hardware.expands else hardware.value_bytes
        plain, quantised, expandable = self._weight_counts
        parts = {
            "runtime": hardware.overhead,
            "weights": stored * (plain + expandable * plan.hold_expanded) + hardware.nf4_bytes * quantised,
            "teacher and reward models": stored * work.other_weights
            + hardware.nf4_bytes * work.other_nf4_weights
            + hardware.value_bytes * work.other_values,
            "adapters and optimizer": 16 * work.trained_parameters + 4 * work.frozen_parameters,
            "expanding NF4": hardware.value_bytes * self._largest_product if expands else 0,
            "copies of experts": self._expert_copies,
            "sampling": self._sampling(plan) if work.decode_rows else 0,
            "training": self._training(plan) if work.step_samples else 0,
        }
        return {name: int(size) for name, size in parts.items() if size}

    @cached_property
    def _weight_counts(self) -> tuple[int, int, int]:
        """The decoder's weights outside NF4, those in NF4, and those of them that may be held expanded."""
        shape = self.shape
        total = shape.parameters - (shape.vision.parameters if shape.vision else 0)
        if not self.work.nf4:
            return total, 0, 0
        linear, unquantised = layer_memory.projection_weights(shape)
        quantised = linear - unquantised + layer_memory.expert_weights(shape)
        return total - quantised, quantised, linear - unquantised

    @cached_property
    def _largest_product(self) -> int:
        sizes = self.shape.projections()
        return max(sum(math.prod(sizes.get(name, [0])) for name in names) for names in FUSED.values())

    @property
    def _expert_copies(self) -> int:
        """The formula expands a stack in NF4, and on a GPU gathers up to two more. Kernels copy nothing."""
        shape, hardware = self.shape, self.hardware
        if not (shape.experts and hardware.formulas):
            return 0
        largest = max(map(math.prod, shape.experts.stacks(shape.width).values()))
        return (self.work.nf4 + 2 * hardware.gpu) * largest * hardware.value_bytes

    def _sampling(self, plan: Plan) -> float:
        shape, work = self.shape, self.work
        rows = min(plan.decode_rows, self.most_rows)
        prompts = self._prompts(rows)
        to_prefill = prompts * work.prompt_tokens
        if work.later_rows:  # their answers so far are prefilled again after each update
            to_prefill += rows * work.answer_tokens
        prefill = max(work.prompt_tokens, min(plan.micro_batch_tokens, to_prefill))
        total = self._cache(plan) + prefill * (3 * self._layer_bytes + self._routed_bytes)
        total += 16 * rows * shape.vocab  # the logits, and the fp32 tensors that a draw makes of them
        total += layer_memory.delta_scratch(shape, prefill, prompts, training=False)
        if self.hardware.formulas:  # attention copies one layer's keys and values for each row
            layer_keys = 2 * shape.kv_heads * shape.head_size * self.hardware.value_bytes
            total += 2 * rows * (work.prompt_tokens + work.answer_tokens) * layer_keys
        return total

    def _cache(self, plan: Plan) -> float:
        """Returns the bytes of the cache, with any recurrent states and decoding's copy of the adapters."""
        rows = min(plan.decode_rows, self.most_rows)
        sequences = rows + self._prompts(rows)
        states = layer_memory.state_bytes(self.shape, self.hardware.value_bytes) * sequences
        return (plan.cache_tokens or self.full_cache(rows)) * self._keys + states + 1.5 * self._cast_adapters

    def _training(self, plan: Plan) -> float:
        shape, work, value = self.shape, self.work, self.hardware.value_bytes
        row = work.row_tokens or work.prompt_tokens + work.answer_tokens
        tokens = max(row, min(plan.micro_batch_tokens, work.step_samples * row))
        copies = 0
        answers = min(work.group_size, work.step_samples) * work.answer_tokens
        if work.group_size > 1 and work.prompt_tokens + answers > plan.micro_batch_tokens:
            # The prompt's graph waits while its answers take turns. Its keys and values are
            # there in fp32, with their gradient, and once more beside the answers' own.
            turn = max(work.answer_tokens, min(answers, plan.micro_batch_tokens))
            tokens = max(work.prompt_tokens, turn) if plan.recompute_prompts else work.prompt_tokens + turn
            copies = work.prompt_tokens * self._keys * (8 // value + 1)
            copies += 3 * layer_memory.state_bytes(shape, value)

        inputs = 2 * shape.width * value  # all that a recomputed layer keeps of a token
        kept = (shape.layers - plan.recompute_layers) * self._layer_bytes + plan.recompute_layers * inputs
        if shape.vision and work.image_tokens:
            kept += shape.vision.token_values * value
        # A logit takes 4 bytes, its gradient 2 more in a 16-bit model, and the formulas two more copies.
        logit_bytes = 4 + (2 if value == 2 else 0) + (8 if self.hardware.formulas else 0)
        logits = min(plan.logit_chunk, tokens) * shape.vocab * logit_bytes
        # The layer that is running holds more for a while: its gradients, or the delta rule's steps.
        delta = layer_memory.delta_scratch(shape, tokens, math.ceil(tokens / row), training=True)
        running = max(2 * tokens * (self._layer_bytes + self._routed_bytes), delta)
        total = tokens * kept + running + copies + logits + 1.5 * self._cast_adapters
        return total * self.hardware.gaps + (self._cache(plan) if plan.keep_cache else 0)

    @cached_property
    def _layer_bytes(self) -> float:
        """What a layer keeps of a token: two norms' inputs, q, k, v, attention's output, gate, up, x A^T."""
        shape, value = self.shape, self.hardware.value_bytes
        values = layer_memory.kept_values(shape)
        if self.hardware.formulas:
            # They also keep silu(gate), and the norms' inputs in fp32 or attention's output again.
            values += shape.mlp_width + (4 * shape.width if value == 2 else shape.heads * shape.head_size)
        rank = self.work.trained_parameters / lora_parameters(shape, PROJECTIONS, 1)
        if self.work.trains_experts and (experts := shape.experts):  # their adapters keep their inputs
            rank = self.work.trained_parameters / lora_parameters(shape, EXPERT_STACKS, 1)
            values += experts.chosen * (shape.width + experts.width + 2 * rank)
        return value * (values + 7 * rank)

    @property
    def _routed_bytes(self) -> int:
        """The copies of a token that its experts take or give."""
        shape = self.shape
        return shape.experts.chosen * shape.width * self.hardware.value_bytes if shape.experts else 0

    @cached_property
    def _keys(self) -> int:
        return self.shape.cached_values * self.hardware.value_bytes

    @property
    def _cast_adapters(self) -> int:
        return self.hardware.value_bytes * (self.work.trained_parameters + self.work.frozen_parameters)

    @property
    def most_rows(self) -> int:
        """The rows that are worth a slot. On a GPU, later rollouts' rows get the slots that cost little."""
        rows = self.work.decode_rows
        if not self.hardware.gpu:
            return rows
        return max(rows, min(rows + self.work.later_rows, FREE_TOKENS))

    def full_cache(self, rows: int) -> int:
        """Returns the tokens that this many rows hold when all reach the length limit."""
        return rows * (self.work.answer_tokens + 24) + self._prompts(rows) * self.work.prompt_tokens

    def _prompts(self, rows: int) -> int:
        """Returns how many prompts these rows may belong to. A group's last rows outlive the others."""
        work = self.work
        all_groups = math.ceil((work.decode_rows + work.later_rows) / work.group_size)
        groups = min(rows, 2 * math.ceil(rows / work.group_size), all_groups)
        return max(groups, min(rows, work.lone_prompts))

    def peak(self, plan: Plan) -> int:
        parts = self.estimate(plan)
        working = sum(parts.values()) - min(parts.get("sampling", 0), parts.get("training", 0))
        return max(working, self.encoding())

    def encoding(self) -> int:
        """The peak while images are encoded. The vision tower is gone before the decoder loads."""
        vision, tokens, hardware = self.shape.vision, self.work.image_tokens, self.hardware
        if not (vision and tokens):
            return 0
        value = 4 if hardware.fp16 else hardware.value_bytes
        return hardware.overhead + vision.encoding_bytes(tokens, value, hardware.gaps)

    def fits(self, plan: Plan) -> bool:
        return self.peak(plan) <= HEADROOM * self.hardware.budget

    def choose(self) -> Plan:
        """The fastest plan that fits."""
        plans = filter(None, map(self._with_rows, self._training_plans()))
        if first := next(plans, None):
            if not (self.hardware.gpu and self.work.decode_rows):
                return first
            # Recording the graphs again at each rollout costs more than a slightly leaner training does.
            most_recomputed = first.recompute_layers + self.shape.layers // 4
            near = takewhile(lambda plan: plan.recompute_layers <= most_recomputed, chain([first], plans))
            return next((p for p in near if p.keep_cache and p.decode_rows >= first.decode_rows), first)
        *_, plan = self._training_plans()
        raise UserError(
            f"this job needs at least {size_text(self.peak(plan) / HEADROOM)} of memory, but "
            f"{size_text(self.hardware.budget)} is available ({self.breakdown(plan)}). {self.remedies()}"
        )

    def _with_rows(self, plan: Plan) -> Plan | None:
        """Returns the plan with as many rows to decode as fit, or None if it does not fit."""
        if not self.fits(plan):
            return None
        most = min(self.most_rows, 512 if self.hardware.gpu else 128) or 1  # wider is no faster
        best = next(filter(self.fits, (replace(plan, decode_rows=rows) for rows in range(most, 0, -1))))
        # A copy of the weights is not worth decoding less than a group at a time.
        if plan.hold_expanded and best.decode_rows < min(most, max(16, self.work.group_size)):
            return None
        return self._with_cache(best, most)

    def _with_cache(self, plan: Plan, most_rows: int) -> Plan:
        """Sizes the cache. Few rows reach the length limit, so more may decode than would fit if all did."""
        if not self.work.decode_rows:
            return plan
        for full_rows in range(plan.decode_rows, 0, -1):
            tokens = self.full_cache(full_rows)
            usual = self.work.answer_tokens * USUAL_SHARE + self.work.prompt_tokens / self.work.group_size
            rows = min(most_rows, max(full_rows, int(tokens / usual)))
            sized = replace(plan, decode_rows=rows, cache_tokens=tokens)
            if self.fits(sized):
                return self._keeping_cache(sized) if self.hardware.gpu else sized
        return plan

    def _keeping_cache(self, plan: Plan) -> Plan:
        """Keeps the cache beside training if there is room, since its graphs take long to record again.

        For that it may shrink until the rows have room for half of the length limit each.
        """
        least = min(plan.cache_tokens, self.full_cache(plan.decode_rows) // 2)
        for tokens in range(plan.cache_tokens, least - 1, -max(1, plan.cache_tokens // 16)):
            kept = replace(plan, cache_tokens=tokens, keep_cache=True)
            if self.fits(kept):
                return kept
        return plan

    def _training_plans(self) -> Iterator[Plan]:
        """From the fastest to the leanest."""
        # On a CPU, twice these tokens and a kept prompt take half as much memory again, for a small gain.
        # The GPU's figures are judgements.
        plenty, least = (8192, 2048) if self.hardware.gpu else (1024 // self.hardware.value_bytes, 256)
        budgets = [tokens for tokens in (plenty, plenty // 2, plenty // 4) if tokens >= least]
        if self.work.micro_batch_tokens:
            budgets = [self.work.micro_batch_tokens]
        on_cpu = not self.hardware.gpu
        plan = Plan(
            1,
            logit_chunk=plenty // 2 if on_cpu else 1024,
            recompute_prompts=on_cpu and self.work.may_recompute,
        )
        for hold in (True, False) if self.work.nf4 and self.hardware.expands else (False,):
            for tokens in budgets:
                yield replace(plan, micro_batch_tokens=tokens, hold_expanded=hold)
        tokens = self.work.micro_batch_tokens or 1  # one sample at a time
        plan = Plan(max(tokens, budgets[-1] // 2), logit_chunk=128, recompute_prompts=self.work.may_recompute)
        for layers in range(self.shape.layers + 1 if self.work.may_recompute else 1):
            yield replace(plan, recompute_layers=layers)
        yield replace(plan, micro_batch_tokens=tokens, recompute_layers=layers, logit_chunk=64)

    def shrink(self, plan: Plan, sampling: bool) -> Plan:
        """A leaner plan, after memory ran out all the same."""
        if plan.keep_cache and not sampling:
            return replace(plan, keep_cache=False)
        # A smaller cache costs little, while expanding the weights at each use slows every step.
        least_rows = max(16, self.work.group_size) if plan.hold_expanded else 1
        if sampling and plan.decode_rows > least_rows:
            return replace(plan, decode_rows=plan.decode_rows // 2, cache_tokens=plan.cache_tokens // 2)
        if plan.hold_expanded and (sampling or plan.micro_batch_tokens <= max(2048, self.work.answer_tokens)):
            return replace(plan, hold_expanded=False)
        if plan.micro_batch_tokens > max(self.work.answer_tokens, 1):
            return replace(
                plan,
                micro_batch_tokens=plan.micro_batch_tokens // 2,
                logit_chunk=max(16, plan.logit_chunk // 2),
            )
        if not sampling and self.work.may_recompute and plan.recompute_layers < self.shape.layers:
            return replace(plan, recompute_layers=(plan.recompute_layers + self.shape.layers + 1) // 2)
        raise UserError(f"out of memory, even one sample at a time. {self.remedies()}")

    def remedies(self) -> str:
        options = [] if self.work.nf4 else ["set use_4bit: true"]
        has_plain_others = self.work.other_weights > self.work.other_nf4_weights
        options += ["set teacher_use_4bit or reward_use_4bit"] if has_plain_others else []
        options += ["set bf16: true"] if self.hardware.gpu and self.hardware.value_bytes == 4 else []
        options += [] if self.work.may_recompute else ["remove gradient_checkpointing: false"]
        options += ["remove micro_batch_tokens"] if self.work.micro_batch_tokens else []
        options += ["lower max_pixels"] if self.work.image_tokens else []
        options += ["lower the length limits" + (" or lora_r" if self.work.step_samples else "")]
        return f"To fit it, {'; '.join(options)}; or free memory, or raise memory_limit."

    def breakdown(self, plan: Plan) -> str:
        text = ", ".join(f"{name} {size_text(size)}" for name, size in self.estimate(plan).items())
        if encoding := self.encoding():
            text += f"; before those, {size_text(encoding)} to encode images"
        return text

    def describe(self, plan: Plan) -> str:
        choices = [f"{plan.micro_batch_tokens:,} tokens a micro-batch"]
        if self.work.step_samples:
            choices.append(f"{plan.recompute_layers} of {self.shape.layers} layers recomputed")
        if self.work.decode_rows:
            choices.append(f"{plan.decode_rows} rows decoded at once")
        if self.work.nf4 and self.hardware.expands:
            choices.append("NF4 " + ("held expanded" if plan.hold_expanded else "expanded at each use"))
        return (
            f"memory plan: {', '.join(choices)}\n"
            f"memory estimate: {size_text(self.peak(plan))} of {size_text(self.hardware.budget)} "
            f"({self.breakdown(plan)})"
        )


def size_text(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / MIB:.0f} MiB"
