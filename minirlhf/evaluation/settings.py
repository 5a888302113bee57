"""An evaluation's config, from its own file or from a training run's."""

from minirlhf.config import METHODS, EvalConfig
from minirlhf.config.arguments import COMMAND_LINE, Settings
from minirlhf.config.loading import make_config
from minirlhf.config.types import field_types
from minirlhf.records.unnamed import folder_of

_TRAINING = tuple(METHODS.values())
_TRAINING_ONLY = {key for cls in _TRAINING for key in field_types(cls)} - set(field_types(EvalConfig))


def eval_config(settings: Settings) -> tuple[EvalConfig, bool]:
    """Also tells whether the file is a training config, whose run is then what is evaluated."""
    in_file = {key for key in settings if not settings.place(key).startswith(COMMAND_LINE)}
    if of_run := bool(_TRAINING_ONLY & in_file) and "adapters" not in in_file:
        settings["output_dir"] = folder_of(settings)
        # The file's values are for rollouts. Sample as the run's own evaluations do, unless told otherwise.
        for key, value in (("num_generations", "1"), ("temperature", settings.pop("eval_temperature", "0"))):
            if not settings.place(key).startswith(COMMAND_LINE):
                settings[key] = value
    return make_config(EvalConfig, settings, also=_TRAINING), of_run
