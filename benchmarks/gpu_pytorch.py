"""The PyTorch back end beside transformers' `generate`, with the same random weights.

    python benchmarks/gpu_pytorch.py [--device npu] [--model tiny]

Both answer 16 prompts greedily, and the prompts' time counts. No figure is reported until
transformers has scored the answers. `gpu.py` runs this on `torch:cuda`.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers
from gpu_figures import Figure
from gpu_models import CONFIGS, folder_of
from gpu_reference import WrongResult

from whimbrel import LLM, SamplingParams
from whimbrel.backends.pytorch.arrays import to_device
from whimbrel.checkpoint.dummy import DummyCheckpoint
from whimbrel.core.settings import EngineSettings
from whimbrel.frontend.results import RequestOutput

_STREAMS, _PROMPT, _ANSWER = 16, 128, 256
_TOLERANCE = 0.5  # for the mean difference of logprobs; another model is off by 1 or more
_MODELS = {name: config for name, config in CONFIGS.items() if name.startswith("Llama")}
_MODELS["tiny"] = CONFIGS["Llama-3.1-8B"] | {
    "vocab_size": 2048,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "head_dim": 16,
}

Prompts = list[list[int]]


def beside_transformers(
    name: str, bandwidth: float | None = None, device: str = "torch:cuda"
) -> Iterator[Figure]:
    config, draws = {"tie_word_embeddings": False} | _MODELS[name], random.Random(0)

    def prompts() -> Prompts:
        return [draws.choices(range(config["vocab_size"]), k=_PROMPT) for _ in range(_STREAMS)]

    def rate(generate: Callable[[Prompts], list[list[int]]]) -> float:
        given, started = prompts(), time.perf_counter()
        return sum(map(len, generate(given))) / (time.perf_counter() - started)

    def ours(given: Prompts, logprobs: int | None = None) -> list[RequestOutput]:
        params = SamplingParams(
            max_tokens=_ANSWER, temperature=0, ignore_eos=True, logprobs=logprobs
        )
        return llm.generate(given, params, use_tqdm=False)

    def theirs(given: Prompts) -> list[list[int]]:
        ids = torch.tensor(given, device=peer.device)
        options = {"max_new_tokens": _ANSWER, "do_sample": False, "eos_token_id": None}
        answers = peer.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return answers[:, _PROMPT:].tolist()

    with folder_of(config) as folder:
        flags = {"load_format": "dummy", "max_total_tokens": 2 * _STREAMS * (_PROMPT + _ANSWER)}
        with LLM(folder, device=device, max_model_len=1024, **flags) as llm:
            peer = _peer(folder, EngineSettings(device=device).torch_device)
            ours(prompts())  # which captures any graphs, so that the checked run replays them
            error = _check(peer, ours(prompts(), logprobs=0))
            theirs(prompts())
            engines = lambda given: [it.outputs[0].token_ids for it in ours(given)], theirs
            rounds = [[rate(engine) for engine in engines] for _ in range(3)]
    print(f"{name}, {device}: logprobs are off by {error:.3f} on average")
    own, other = map(statistics.median, zip(*rounds, strict=True))
    beside = f"{own:.0f} tokens/s; transformers {transformers.__version__}, {other:.0f}"
    yield Figure(f"{name}, {device}, {_STREAMS} streams", own / other, "× generate", beside)


def _peer(folder: str, device: str) -> transformers.PreTrainedModel:
    """transformers' model, with the weights that `load_format="dummy"` gives."""
    config, weights = transformers.AutoConfig.from_pretrained(folder), DummyCheckpoint(Path(folder))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:  # norms are ones in both
            matrix = weights.matrix(name.removesuffix(".weight"), *parameter.shape)
            parameter.data.copy_(to_device(matrix.values, parameter.device))
    return model.eval()


@torch.inference_mode()
def _check(peer: transformers.PreTrainedModel, results: list[RequestOutput]) -> float:
    """Return the worst request's mean difference from the peer's logprobs, or raise `WrongResult`.

    A token that is not the peer's likeliest adds its distance from that one.
    """
    errors = []
    for result in results:
        answer = result.outputs[0]
        ids = torch.tensor([*result.prompt_token_ids, *answer.token_ids], device=peer.device)
        exact = peer(ids[None]).logits[0, _PROMPT - 1 : -1].float().log_softmax(dim=1)
        chosen = exact.gather(1, ids[_PROMPT:, None])[:, 0]
        pairs = zip(answer.token_ids, answer.logprobs, strict=True)
        own = chosen.new_tensor([row[token].logprob for token, row in pairs])
        errors.append(((own - chosen).abs() + exact.amax(dim=1) - chosen).mean())
    if not (error := torch.stack(errors).max().item()) <= _TOLERANCE:
        raise WrongResult(f"the result is wrong, with logprobs off by {error:.3g}")
    return error


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", default="torch:cuda", help="npu, xpu, mps or torch:DEVICE")
    parser.add_argument("--model", default="Llama-3.2-1B", choices=_MODELS)
    options = parser.parse_args()
    if not EngineSettings(device=options.device).torch_device:
        parser.error(f"the PyTorch back end does not run the device {options.device}")
    for figure in beside_transformers(options.model, device=options.device):
        print(figure)


if __name__ == "__main__":
    main()
