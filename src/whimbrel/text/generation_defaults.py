"""The sampling defaults in a checkpoint's generation_config.json."""

import logging
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import SAMPLING_FIELDS, SamplingParams

logger = logging.getLogger(__name__)

_FIELDS = {field.config_key: field.name for field in SAMPLING_FIELDS if field.config_key}

# Ways of decoding that are not built, each with the value that turns it off.
_UNSUPPORTED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
}


def sampling_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Return defaults for `SamplingParams`. The engine reads the keys that forbid tokens."""
    defaults = {}
    for key, name in _FIELDS.items():
        if (value := config.get(key)) is not None:
            try:
                SamplingParams(**{name: value})
                defaults[name] = value
            except RequestError as error:
                logger.warning("generation_config.json has a value that is not used: %s", error)
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    for key, off in _UNSUPPORTED.items():
        if config.get(key) not in (None, off):
            logger.warning("generation_config.json sets %s, which is not supported", key)
    return defaults
