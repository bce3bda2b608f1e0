"""A round of rollouts on a CPU, new weights included, beside transformers' `generate`.

    python benchmarks/cpu_rollouts.py [--model NAME] [--tokens N] [--formats]

The trainer is transformers' model in float32. Its weights change before each round, and it scores
our samples again. `--formats` instead lists how far each format's logprobs are from the trainer's.
"""

import argparse
import copy
import time

import torch
import transformers

from whimbrel import LLM, SamplingParams
from whimbrel.core.host import usable_cores

TOPICS = "rivers", "chess", "bread", "comets", "violins", "deserts", "trains", "bees"
SAMPLES, TEMPERATURE = 8, 0.7
FORMATS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {},
    **{scheme: {"quantization": scheme} for scheme in ("int8", "fp8", "int4")},
}
TOLERANCE = 0.05  # for the mean difference of logprobs in BF16


def roll_out(llm, trainer, prompts, tokens, n=SAMPLES):
    llm.update_weights(trainer.state_dict())
    params = SamplingParams(
        n=n, max_tokens=tokens, temperature=TEMPERATURE, logprobs=0, ignore_eos=True, seed=0
    )
    return llm.generate(prompts, params, use_tqdm=False)


def logprobs(tokens, rows):
    return torch.tensor([row[id].logprob for id, row in zip(tokens, rows, strict=True)])


def differences(trainer, results):
    """How far the logprobs of each prompt's first sample are from the trainer's."""
    found = []
    for result in results:
        prompt, answer = result.prompt_token_ids, result.outputs[0]
        ids = torch.tensor([prompt + answer.token_ids])
        rows = (trainer(ids).logits[0, len(prompt) - 1 : -1] / TEMPERATURE).log_softmax(-1)
        theirs = rows.gather(1, ids[0, len(prompt) :, None])[:, 0]
        found.append((logprobs(answer.token_ids, answer.logprobs) - theirs).abs())
    return torch.cat(found)


def count_same_bits(llm, prompts, tokens):
    """Sample at a temperature of 1, and count the logprobs that scoring the text gives again."""
    params = SamplingParams(max_tokens=tokens, logprobs=0, ignore_eos=True)
    results = llm.generate(prompts, params, use_tqdm=False)
    texts = [each.prompt_token_ids + each.outputs[0].token_ids for each in results]
    scored = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    same = 0
    for result, again in zip(results, scored, strict=True):
        ids, rows = result.outputs[0].token_ids, result.outputs[0].logprobs
        same += (logprobs(ids, rows) == logprobs(ids, again.prompt_logprobs[-tokens:])).sum()
    return int(same)


def time_transformers(trainer, dtype, batch, tokens):
    model = copy.deepcopy(trainer).to(dtype)
    options = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0}
    model.generate(**batch, max_new_tokens=2, **options)
    started = time.perf_counter()
    model.generate(
        **batch,
        num_return_sequences=SAMPLES,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        **options,
    )
    return time.perf_counter() - started


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="in each sample")
    parser.add_argument("--formats", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(usable_cores())
    torch.manual_seed(0)
    trainer = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    chats = [[{"role": "user", "content": f"Tell me about {topic}."}] for topic in TOPICS]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    prompts = [
        ids[mask == 1].tolist()
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    for tensor in trainer.parameters():  # stands for training, so the files' weights are wrong
        tensor.mul_(1 + 0.03 * torch.randn(tensor.shape[-1]))
    flags = {
        "device": "cpu",
        "logprobs_mode": "processed_logprobs",
        "max_model_len": 1024,
        "seed": 0,
    }

    if options.formats:
        for name, own in FORMATS.items():
            with LLM(options.model, **flags, **own) as llm:
                off = differences(trainer, roll_out(llm, trainer, prompts, options.tokens, n=1))
                same = count_same_bits(llm, prompts, options.tokens)
            print(
                f"{name:9} off by {off.mean():.2g} on average, and at most {off.max():.2g}; "
                f"the same bits when scored again: {same} of {len(off)}"
            )
        return

    with LLM(options.model, **flags) as llm:
        llm.generate(prompts, SamplingParams(max_tokens=2), use_tqdm=False)
        started = time.perf_counter()
        results = roll_out(llm, trainer, prompts, options.tokens)
        ours = time.perf_counter() - started
        same = count_same_bits(llm, prompts, options.tokens)
    if not (off := differences(trainer, results).mean()) < TOLERANCE:
        raise SystemExit(f"the result is wrong, with logprobs off by {off:.3g}")
    print(f"Whimbrel in BF16: {ours:.2f} s, with logprobs off by {off:.2g}")
    print(f"the same bits when scored again: {same} of {len(prompts) * options.tokens}")
    for dtype in torch.float32, torch.bfloat16:
        theirs = time_transformers(trainer, dtype, batch, options.tokens)
        print(f"transformers in {dtype}: {theirs:.2f} s, {theirs / ours:.2f} × as long")


if __name__ == "__main__":
    main()
