"""Random LoRA adapters written by PEFT, which then serves as the oracle."""

import copy
import warnings

import numpy as np
import peft
import torch

from tests.support.engine import random_prompt
from tests.support.tiny import oracle_logprobs
from whimbrel import LoRARequest, SamplingParams

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LAYERS = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
EVERYTHING = [*LAYERS, "embed_tokens", "lm_head"]
# The first of two prompts that are scored together ends in the middle of a step.
PROMPTS = [random_prompt(length, seed) for seed, length in enumerate((40, 7, 35, 1))]


def adapted(model, folder, seed=0, targets=LAYERS, saving=None, **options):
    """Save a random adapter of `model`. Return its `LoRARequest`, and PEFT's model."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": targets} | options)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        tuned = peft.get_peft_model(copy.deepcopy(model), config).eval()
        for name, parameter in tuned.named_parameters():
            if "lora_" in name:
                parameter.normal_(
                    0, 0.3 if "embedding" in name else 0.6 / parameter.shape[1] ** 0.5
                )
            elif "modules_to_save" in name:
                parameter.mul_(1 + 0.3 * torch.randn_like(parameter))
        tuned.save_pretrained(folder, **saving or {})
    return LoRARequest(folder.name, seed, folder), tuned


def answer(llm, requests, prompts=PROMPTS, **params):
    """Answer `prompts` together, each with its own adapter."""
    chosen = {"max_tokens": 4, "seed": 1, "logprobs": 0, "ignore_eos": True} | params
    prompts = prompts[: len(requests)]
    return llm.generate(prompts, SamplingParams(**chosen), lora_request=requests, use_tqdm=False)


def logprobs(result):
    """Those of the answer's tokens, after those of the prompt's if they were asked for."""
    rows = [*(result.prompt_logprobs or [None])[1:], *result.outputs[0].logprobs]
    tokens = (result.prompt_token_ids + result.outputs[0].token_ids)[-len(rows) :]
    return [row[token].logprob for row, token in zip(rows, tokens, strict=True)]


def assert_matches_peft(results, oracles, tolerance=1e-3):
    for result, oracle in zip(results, oracles, strict=True):
        tokens, ours = result.prompt_token_ids + result.outputs[0].token_ids, logprobs(result)
        expected = oracle_logprobs(oracle, tokens)[np.arange(len(tokens) - 1), tokens[1:]]
        np.testing.assert_allclose(ours, expected[-len(ours) :], rtol=0, atol=tolerance)
