"""An evaluation's config, from its own file or from a training run's."""

from dataclasses import replace
from pathlib import Path

from minirlhf.config import METHODS, EvalConfig, TrainConfig
from minirlhf.config.arguments import COMMAND_LINE
from minirlhf.config.loading import make_config, read_settings
from minirlhf.config.peers import Settings
from minirlhf.config.types import as_settings, field_types
from minirlhf.evaluation.candidates import named_adapters
from minirlhf.records.folder import CONFIG_FILE, run_of, stand_in_start, trained_adapter
from minirlhf.records.unnamed import folder_of

_TRAINING = tuple(METHODS.values())
_TRAINING_ONLY = {key for cls in _TRAINING for key in field_types(cls)} - set(field_types(EvalConfig))


def eval_config(settings: Settings) -> tuple[EvalConfig, bool]:
    """Also tells whether output_dir is a training run's, whose adapter is then what is evaluated."""
    typed = {key for key in settings if settings.place(key).startswith(COMMAND_LINE)}
    in_file = set(settings) - typed
    if not _TRAINING_ONLY & in_file or "adapters" in in_file:
        return make_config(EvalConfig, settings, also=_TRAINING), False
    as_given = dict(settings)
    # The file's values are for rollouts. Sample as the run's own evaluations do, unless told otherwise.
    sampling = {"num_generations": "1", "temperature": settings.pop("eval_temperature", "0")}
    settings.update({key: value for key, value in sampling.items() if key not in typed})
    config = make_config(EvalConfig, settings, also=_TRAINING)

    path = Path(settings.file).expanduser()
    if path.name == CONFIG_FILE and run_of(path.parent):  # a run's own file moves with it
        run = str(path.parent)
    else:
        run = folder_of(read_settings([settings.file]) if "output_dir" in typed else as_given)
    if "output_dir" not in typed:
        return _of_run(config, run), True
    if not trained_adapter(Path(config.output_dir).expanduser()) and trained_adapter(Path(run).expanduser()):
        config = _of_run(config, run)  # --output then says only where the report goes
        return replace(config, adapters=named_adapters(config), output_dir=settings["output_dir"]), False
    return _of_run(config, config.output_dir), True


def of_training(config: TrainConfig) -> EvalConfig:
    """Returns the config that evaluates a run as the run itself does."""
    shared = {key: getattr(config, key) for key in field_types(EvalConfig) if hasattr(config, key)}
    shared |= {"num_generations": 1, "temperature": getattr(config, "eval_temperature", 0)}
    return _of_run(EvalConfig(**shared), folder_of(as_settings(config)))


def _of_run(config: EvalConfig, run: str) -> EvalConfig:
    """Returns the config for a run's folder, with the run's copy of its starting adapter if that has gone."""
    kept = config.sft_model_path and stand_in_start(Path(run).expanduser(), config.sft_model_path)
    return replace(config, output_dir=run, sft_model_path=str(kept) if kept else config.sft_model_path)
