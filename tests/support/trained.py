"""Checkpoints with trained weights, whose outliers and sharp attention random ones lack.

`python -m tests.support.trained FOLDER` saves the first layers of SmolLM2-135M in 40 MB. On a
machine that cannot download the model, name that folder in `WHIMBREL_TEST_MODEL`.
"""

import json
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from huggingface_hub import snapshot_download

from tests.support.toy import SMOLLM

TEXT = "\n\n".join(topics.values())  # Python's manual, which comes with every Python
_LAYERS, _VOCAB = 5, 4096


def published():
    """The folder of a published model, and `TEXT` in its tokens."""
    folder = os.environ.get("WHIMBREL_TEST_MODEL")
    folder = Path(folder or snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors"]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    return folder, tokenizer.encode(TEXT[:100_000])


def train_small_model(folder, device, steps=250):
    """Saves a Llama that has learnt `TEXT` as bytes, and returns its last loss."""
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=960,
        intermediate_size=2880,
        num_hidden_layers=3,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=128,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model, data = transformers.LlamaForCausalLM(config), torch.tensor(list(TEXT.encode()))
        windows = data.unfold(0, 256, 1)
        optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 1e-3 * min((step + 1) / 30, 1.1 - step / steps)
            batch = windows[torch.randint(len(windows), (32,))]
            with torch.autocast(device, torch.bfloat16):
                loss = model(batch, labels=batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    model.to(torch.bfloat16).save_pretrained(folder)
    return loss.item()


def save_first_layers(folder):
    """With the first tokens of the vocabulary, which are a smaller BPE of their own."""
    source, _ = published()
    model = transformers.AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=_LAYERS)
    model.resize_token_embeddings(_VOCAB)
    model.save_pretrained(folder)
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    bpe = tokenizer["model"]
    bpe["vocab"] = {token: id for token, id in bpe["vocab"].items() if id < _VOCAB}
    bpe["merges"] = [pair for pair in bpe["merges"] if pair.replace(" ", "") in bpe["vocab"]]
    Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))


if __name__ == "__main__":
    save_first_layers(sys.argv[1])
