"""The adapters on one policy's weights: the one that it starts from, and the one that it trains.

The policy is base + starting adapter + trained adapter. Without the last it is the reference. With
`continue_adapter` the trained one begins as a copy of the starting one, and takes its place.
"""

from minirlhf.config import AdapterConfig
from minirlhf.data.source import Source
from minirlhf.errors import UserError, notice
from minirlhf.model.decoder import Decoder
from minirlhf.model.dropout import Dropout
from minirlhf.model.lora import Adapter, AdapterWithRows, TrainedAdapter, fresh_adapter, rows_of
from minirlhf.model.trainable_tokens import starting_rows
from minirlhf.seeds import derive_seed


def adapters_to_train(
    config: AdapterConfig, source: Source, model: Decoder, reference: list[Adapter]
) -> tuple[TrainedAdapter, list[Adapter]]:
    """Returns the adapter to train, and all that the policy then applies, the newest first."""
    ids = source.token_ids(config.trainable_tokens, "trainable_tokens")
    earlier_rows = rows_of(reference)
    rows = starting_rows(model, ids, earlier_rows)
    if not (config.continue_adapter and reference):
        model.shape.require_targets(config.lora_target_modules)
        start = fresh_adapter(
            model.shape, config.lora_target_modules, config.lora_r, config.lora_alpha, config.seed
        )
        trained = TrainedAdapter(start, model.device, rows)
        return trained, [trained.factors, *reference]

    if config.lora_r not in (AdapterConfig.lora_r, source.adapter_rank):
        raise UserError(
            f"lora_r is {config.lora_r}, but continue_adapter trains {source.adapter} further, whose rank is "
            f"{source.adapter_rank}. Remove one of the two keys."
        )
    notice(
        f"{source.adapter} is trained further, with its own rank of {source.adapter_rank}, alpha and modules."
    )
    trained = TrainedAdapter(reference[0], model.device, rows)
    return trained, [trained.factors, *([AdapterWithRows({}, earlier_rows)] if earlier_rows else [])]


def dropout_for(config: AdapterConfig, model: Decoder) -> Dropout | None:
    if config.lora_dropout and config.disable_dropout:
        notice("lora_dropout is off, so that policy and reference agree. disable_dropout: false keeps it.")
    elif config.lora_dropout:
        return Dropout(model, config.lora_dropout, derive_seed(config.seed, "dropout"))
    return None
