"""The sampling defaults in a checkpoint's generation_config.json."""

import logging
from collections.abc import Mapping
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import SAMPLING_FIELDS, SamplingParams

logger = logging.getLogger(__name__)

_FIELDS = {field.config_key: field.name for field in SAMPLING_FIELDS if field.config_key}

_RANDOMNESS = ("temperature", "top_p", "top_k", "min_p")
_INTERACTIVE_TEMPERATURE = 0.2  # at the APIs' 1, small models ramble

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


def interactive_defaults(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return how `chat`, `generate` and the page sample: as the model's `defaults` say, or cool."""
    named = {name: defaults[name] for name in _RANDOMNESS if name in defaults}
    return {"temperature": 1.0 if named else _INTERACTIVE_TEMPERATURE} | named
