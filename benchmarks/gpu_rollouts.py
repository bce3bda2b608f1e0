"""What a trainer waits for on a GPU: new weights from its tensors, sleeping and waking."""

import time
from collections.abc import Callable, Iterator

import torch
import transformers
from gpu_figures import Figure
from gpu_models import CONFIGS, folder_of
from gpu_reference import WrongResult

from whimbrel import LLM, SamplingParams

DEVICE = "cuda"
_PROMPT = list(range(1000, 1128))
_TOLERANCE = 0.5  # for the mean difference of logprobs, as in `gpu_reference`


def update_and_sleep(bandwidth: float, name: str = "Llama-3.1-8B") -> Iterator[Figure]:
    """The trainer is transformers' model on the same GPU, which also checks every answer."""
    with torch.device(DEVICE):
        config = transformers.AutoConfig.for_model(**CONFIGS[name])
        trainer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tensors, free = list(trainer.named_parameters()), _free_memory()
    with folder_of(CONFIGS[name]) as folder, LLM(folder, device=DEVICE, load_format="dummy") as llm:
        if not _error(llm, trainer) > _TOLERANCE:
            raise WrongResult("the check cannot tell the old weights from the new")

        def timed(*calls: Callable[[], object]) -> float:
            started = time.perf_counter()
            for call in calls:
                call()
            return time.perf_counter() - started

        def check() -> None:
            if not (error := _error(llm, trainer)) <= _TOLERANCE:
                raise WrongResult(f"the result is wrong, with logprobs off by {error:.3g}")

        seconds = timed(lambda: llm.update_weights(tensors))
        check()
        least = 2 * sum(tensor.nbytes for _, tensor in tensors) / bandwidth
        yield Figure(f"{name} update, a list", seconds, "s", f"one copy takes {least:.3f} s")

        held = free - _free_memory()
        for cycle in "first", "second":  # the first pins host memory for the weights
            asleep = timed(llm.sleep)
            share = 1 - (free - _free_memory()) / held
            awake = timed(llm.wake_up)
            answering = timed(check)  # which records its graphs again
            parts = f"{asleep:.2f} + {awake:.2f} s; the next answer and its check {answering:.2f} s"
            yield Figure(f"{name} sleep and wake, {cycle}", asleep + awake, "s", parts)
        yield Figure(f"{name} freed by sleep", 100 * share, "%", f"of {held / 2**30:.1f} GiB")

        llm.sleep(2)
        seconds = timed(lambda: llm.update_weights(trainer.named_parameters()))
        llm.wake_up()
        check()
        yield Figure(f"{name} update, an iterator", seconds, "s", "after sleep at level 2")


def _free_memory() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def _error(llm: LLM, trainer: transformers.PreTrainedModel) -> float:
    """The mean difference of a greedy answer's logprobs from the trainer's."""
    params = SamplingParams(max_tokens=16, temperature=0, logprobs=0, ignore_eos=True)
    (answer,) = llm.generate(_PROMPT, params, use_tqdm=False)[0].outputs
    with torch.no_grad():
        logits = trainer(torch.tensor([_PROMPT + answer.token_ids], device=DEVICE)).logits
    rows = logits[0, len(_PROMPT) - 1 : -1].float().log_softmax(-1).cpu()
    triples = zip(answer.token_ids, answer.logprobs, rows, strict=True)
    return sum(abs(ours[id].logprob - row[id].item()) for id, ours, row in triples) / len(rows)
