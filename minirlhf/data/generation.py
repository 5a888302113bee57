"""Where a trained model's answers end, as it is saved for ourselves and for other programs."""

from typing import Any

from minirlhf.data.source import Source

STOP_KEYS = ("stop_strings", "eos_token_ids")
Stops = dict[str, list[Any]]  # those of STOP_KEYS that training had
_PENALTIES = ("repetition_penalty", "no_repeat_ngram_size", "presence_penalty", "frequency_penalty")


def stops_of(config: object) -> Stops:
    return {key: list(getattr(config, key)) for key in STOP_KEYS if getattr(config, key)}


def generation_settings(source: Source, stops: Stops) -> dict[str, Any]:
    """Returns the base's sampling defaults, ending wherever training ended a completion.

    Its penalties are left out: training had none, and they change even greedy text.
    """
    tokenizer = source.tokenizer
    left_out = (*_PENALTIES, "stop_strings", "_from_model_config")
    settings = {key: value for key, value in source.generation.items() if key not in left_out}
    if tokenizer.bos_id is not None:
        settings["bos_token_id"] = tokenizer.bos_id
    if stops.get("stop_strings"):
        settings["stop_strings"] = stops["stop_strings"]
    ends = [tokenizer.eos_id, *sorted(tokenizer.eos_ids), *stops.get("eos_token_ids", ())]
    return settings | {"eos_token_id": list(dict.fromkeys(ends))}
