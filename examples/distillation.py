"""What train_eagle3.py and train_dflash.py share: the data, the training loop and the flags."""

import argparse
import itertools
import json
import random
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

from whimbrel import LLM, SamplingParams

TASKS = [
    "Explain {} to a beginner.",
    "What are the most important facts about {}?",
    "Write a short story that involves {}.",
    "List five tips related to {}.",
    "Write an email to a colleague about {}.",
    "What are the advantages and disadvantages of {}?",
    "Write a Python function that has to do with {}.",
    "How has {} changed over time?",
    "I need some advice on {}. Where should I start?",
    "Why does {} matter?",
]
TOPICS = """
    astronomy, baking bread, budgeting, chess, climate change, cloud computing, coffee, cycling,
    databases, democracy, dinosaurs, dogs, electric cars, evolution, exercise, farming, film making,
    friendship, gardening, geometry, gravity, healthy eating, inflation, interviews, jazz, language
    learning, machine learning, marketing, meditation, mountains, network security, oceans,
    painting, parenting, philosophy, photography, poetry, prime numbers, public speaking, recycling,
    remote work, robots, sleep, social media, sorting, teamwork, the Roman Empire, the human brain,
    time management, travel, vaccines, video games, volcanoes, web design
"""


class Example(NamedTuple):
    """A prompt and its answer, with the model's states at each token."""

    start: int  # of the answer
    tokens: torch.Tensor
    tapped: torch.Tensor  # [tokens, taps · hidden]: the inputs of some layers
    final: torch.Tensor  # [tokens, hidden]

    def wanted(self, output):
        """The model's distribution after each token of the answer, sharpened towards greedy."""
        return (2 * self.final[self.start :].float() @ output.T).float().softmax(-1)


def own_answers(name, count, length):
    """Greedy, since those are the tokens that the head will have to draft."""
    topics = [" ".join(topic.split()) for topic in TOPICS.split(",")]
    subjects = topics + [f"{a} and {b}" for a, b in itertools.combinations(topics, 2)]
    random.Random(0).shuffle(singles := list(itertools.product(TASKS, topics)))
    pairs = ((random.choice(TASKS), random.choice(subjects)) for _ in itertools.count())
    asked = itertools.islice(itertools.chain(singles, pairs), count)
    chats = [[{"role": "user", "content": task.format(subject)}] for task, subject in asked]
    with LLM(name, quantization="int8") as llm:
        results = llm.chat(chats, SamplingParams(max_tokens=length, temperature=0))
    return [(result.prompt_token_ids, result.outputs[0].token_ids) for result in results]


@torch.no_grad()
def read_answers(model, answers, taps):
    """Run the model over `answers`, which are pairs of a prompt's ids and its answer's."""
    examples = []
    for prompt, answer in answers:
        tokens = torch.tensor(prompt + answer)
        states = model.model(tokens[None], output_hidden_states=True, use_cache=False).hidden_states
        tapped = torch.cat([states[tap][0] for tap in taps], -1)
        examples.append(Example(len(prompt), tokens, tapped.bfloat16(), states[-1][0].bfloat16()))
    return examples


def commonest_tokens(model, answers, count):
    """The ids that a head will draft, ascending."""
    tokens = torch.tensor([token for _, answer in answers for token in answer])
    counts = tokens.bincount(minlength=model.config.vocab_size)
    return counts.argsort(descending=True, stable=True)[:count].sort().values


def fit(head, examples, loss_of, *, epochs, rate, report, group=4):
    """`loss_of(example, index)` gives a loss, and the share of first draft tokens that match."""
    optimizer = torch.optim.AdamW(
        head.parameters(), rate, betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, epochs * -(-len(examples) // group), pct_start=0.05, cycle_momentum=False
    )
    for epoch in range(epochs):
        random.Random(epoch).shuffle(examples)
        hits = []
        for first in range(0, len(examples), group):
            for index, example in enumerate(examples[first : first + group]):
                loss, right = loss_of(example, index)
                loss.backward()
                hits.append(right)
            torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
        report(f"epoch {epoch + 1}: {sum(hits) / len(hits):.0%} of first draft tokens were right")


def save(folder, head, config, model, ids):
    """Write a head that drafts the tokens `ids`, with their rows of the model's LM head."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = head.state_dict() | {"lm_head.weight": model.lm_head.weight.detach()[ids]}
    known = torch.zeros(model.config.vocab_size, dtype=torch.bool).index_fill(0, ids, True)
    tensors = {name: each.bfloat16() for name, each in weights.items()}
    tensors |= {"d2t": ids - torch.arange(len(ids)), "t2d": known}
    save_file(tensors, folder / "model.safetensors")
    config = config | {"draft_vocab_size": len(ids)}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def main(train, description, *, answers, epochs):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="a Llama-like model with at least four layers")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--answers", type=int, default=answers)
    parser.add_argument("--length", type=int, default=192, help="of an answer, at most")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--bfloat16", action="store_true", help="faster on a CPU that has it")
    options = parser.parse_args()
    answers = own_answers(options.model, options.answers, options.length)
    print(f"{sum(len(answer) for _, answer in answers)} tokens to learn from", flush=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    # Without the cache, since the weights change inside this block.
    with torch.autocast("cpu", enabled=options.bfloat16, cache_enabled=False):
        train(model, answers, options.folder, vocabulary=4096, epochs=options.epochs)
