"""Distils an EAGLE-3 head for a model from the model's own answers.

    pip install torch transformers
    python examples/train_eagle3.py HuggingFaceTB/SmolLM2-135M-Instruct my-head
    whimbrel chat HuggingFaceTB/SmolLM2-135M-Instruct --speculative my-head

The folder has the layout of EAGLE-3's authors. More answers make a better head.
"""

import argparse
import itertools
import json
import random
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama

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


class Head(nn.Module):
    """Row `i` takes token `i + 1` and the model's states at `i`, and predicts token `i + 2`."""

    def __init__(self, config):
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self.fc_norm = nn.ModuleList(nn.RMSNorm(width, eps) for _ in range(3))
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        layer.hidden_norm = nn.RMSNorm(width, eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * width, outputs, bias=False))
        self.norm = nn.RMSNorm(width, eps)

    def fuse(self, states):
        parts = zip(self.fc_norm, states.chunk(3, -1), strict=True)
        return self.fc(torch.cat([norm(part) for norm, part in parts], -1))

    def forward(self, embedded, features):
        layer, positions = self.midlayer, torch.arange(features.shape[1])[None]
        x = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(features)], -1)
        features = features + layer.self_attn(x, self.rotary(x, positions), None)[0]
        return features + layer.mlp(layer.post_attention_layernorm(features))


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


def train(model, answers, folder, *, vocabulary=8192, epochs=6, rate=2e-3, report=print):
    """`answers` are pairs of a prompt's ids and its answer's."""
    sizes, layers = model.config.to_dict(), model.config.num_hidden_layers
    taps = [2, layers // 2, layers - 1]
    kept = [key for key in llama.LlamaConfig().to_dict() if key in sizes and key != "model_type"]
    config = llama.LlamaConfig(**{key: sizes[key] for key in kept} | {"num_hidden_layers": 1})
    config._attn_implementation = "sdpa"
    examples = []
    with torch.no_grad():
        for prompt, answer in answers:
            tokens = torch.tensor(prompt + answer)
            states = model.model(
                tokens[None], output_hidden_states=True, use_cache=False
            ).hidden_states
            tapped = torch.cat([states[tap][0] for tap in taps], -1)
            examples.append((len(prompt), tokens, tapped.bfloat16(), states[-1][0].bfloat16()))
    counts = torch.tensor([t for _, answer in answers for t in answer]).bincount(
        minlength=config.vocab_size
    )
    ids = counts.argsort(descending=True, stable=True)[:vocabulary].sort().values
    embedding, output = (
        model.get_input_embeddings().weight.detach(),
        model.lm_head.weight.detach()[ids],
    )

    head = Head(config)
    head.norm.load_state_dict(model.model.norm.state_dict())  # so that it starts near the model
    groups = -(-len(examples) // 4)
    optimizer = torch.optim.AdamW(
        head.parameters(), rate, betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, epochs * groups, pct_start=0.05, cycle_momentum=False
    )
    for epoch in range(epochs):
        random.Random(epoch).shuffle(examples)
        hits = []
        for first in range(0, len(examples), 4):
            for index, example in enumerate(examples[first : first + 4]):
                loss, right = _loss(head, embedding, output, *example, steps=1 + index % 2)
                loss.backward()
                hits.append(right)
            nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
        report(f"epoch {epoch + 1}: {sum(hits) / len(hits):.0%} of first draft tokens were right")

    folder.mkdir(parents=True, exist_ok=True)
    tensors = {
        name: each.bfloat16()
        for name, each in (head.state_dict() | {"lm_head.weight": output}).items()
    }
    known = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, ids, True)
    save_file(
        tensors | {"d2t": ids - torch.arange(len(ids)), "t2d": known}, folder / "model.safetensors"
    )
    extra = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": len(ids),
        "fc_norm": True,
    }
    extra |= {"eagle_aux_hidden_state_layer_ids": taps, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | extra, indent=2))


def _loss(head, embedding, output, start, tokens, tapped, final, steps):
    """A second step starts from the head's own features, as deeper draft tokens will."""
    wanted = (2 * final[start:].float() @ output.T).softmax(-1)  # sharpened towards greedy
    features, losses = head.fuse(tapped[None].float()), []
    for step in range(1, steps + 1):
        features = head(embedding[tokens[None, step:]], features[:, :-1])
        logits = head.norm(features[0, start - step :]) @ output.T
        losses.append(nn.functional.cross_entropy(logits, wanted))
        if step == 1:
            right = (logits.argmax(-1) == wanted.argmax(-1)).float().mean().item()
    return sum(losses), right


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="a Llama-like model with at least four layers")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--answers", type=int, default=540)
    parser.add_argument("--length", type=int, default=192, help="of an answer, at most")
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    answers = own_answers(options.model, options.answers, options.length)
    print(f"{sum(len(answer) for _, answer in answers)} tokens to learn from", flush=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    train(model, answers, options.folder, vocabulary=4096, epochs=options.epochs)


if __name__ == "__main__":
    main()
