"""Distils a DFlash block drafter for a model from the model's own answers.

    pip install torch transformers
    python examples/train_dflash.py HuggingFaceTB/SmolLM2-135M-Instruct my-head
    whimbrel chat HuggingFaceTB/SmolLM2-135M-Instruct --speculative my-head

The folder has the layout of `speculators`. More answers make a better head.
"""

import distillation
import torch
from torch import nn
from transformers.models.qwen3 import modeling_qwen3 as qwen3

LAYERS, BLOCK_SIZE = 2, 5
BLOCKS = 56  # that are drawn from an answer, in each epoch
SIZES = """
    vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim
    rms_norm_eps max_position_embeddings
"""


class Head(nn.Module):
    """A block is a token and then masks, each of which predicts the token in its own place.

    It sees all of itself, and the model's states before its first token.
    """

    def __init__(self, config, taps):
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        self.rotary = qwen3.Qwen3RotaryEmbedding(config)
        self.fc = nn.Linear(taps * width, width, bias=False)
        self.layers = nn.ModuleList(qwen3.Qwen3DecoderLayer(config, i) for i in range(LAYERS))
        self.hidden_norm, self.norm = nn.RMSNorm(width, eps), nn.RMSNorm(width, eps)

    def forward(self, states, blocks, places):
        """`blocks` are embeddings `[blocks, size, hidden]`, at `places` `[blocks, size]`."""
        context, x = self.hidden_norm(self.fc(states).float()), blocks.flatten(0, 1)
        earlier = torch.arange(len(context))
        anchors = torch.cat([earlier * 0 - 1, places[:, 0].repeat_interleave(places.shape[1])])
        positions = torch.cat([earlier, places.flatten()])
        sees = (anchors[:, None] == anchors) | (anchors < 0) & (positions < anchors[:, None])
        angles = self.rotary(x, positions[None])
        for layer in self.layers:
            both = torch.cat([context, layer.input_layernorm(x)])
            x = x + layer.self_attn(both[None], angles, sees[None, None])[0][0, len(context) :]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.norm(x).view_as(blocks)


def train(model, answers, folder, *, vocabulary=8192, epochs=6, rate=1.5e-3, report=print):
    """`answers` are pairs of a prompt's ids and its answer's."""
    layers = model.config.num_hidden_layers
    taps = [2, layers // 2, layers - 1]
    sizes = {key: getattr(model.config, key) for key in SIZES.split()}
    config = qwen3.Qwen3Config(**sizes, num_hidden_layers=LAYERS)
    config._attn_implementation = "sdpa"
    answers = [(prompt, answer) for prompt, answer in answers if len(answer) >= BLOCK_SIZE]
    examples = distillation.read_answers(model, answers, taps)
    ids = distillation.commonest_tokens(model, answers, vocabulary)
    embedding = model.get_input_embeddings().weight.detach()
    output = model.lm_head.weight.detach()[ids]
    seen = torch.cat([example.tokens for example in examples])
    mask = int(seen.bincount(minlength=config.vocab_size).argmin())
    # A few values of a state dwarf the rest. These factors even them out, and end up in `fc`.
    squares = [each.tapped[each.start :].float().square().mean(0) for each in examples]
    factors = torch.stack(squares).mean(0).rsqrt()
    weights = torch.exp(-torch.arange(BLOCK_SIZE - 1) / 2)  # a token counts only if all before do
    head = Head(config, len(taps))
    head.norm.load_state_dict(model.model.norm.state_dict())  # so that it starts near the model

    def loss_of(example, _):
        anchors = torch.randperm(len(example.tokens) - example.start - BLOCK_SIZE + 1)[:BLOCKS]
        in_answer = anchors[:, None] + torch.arange(BLOCK_SIZE)
        places = example.start + in_answer
        tokens = example.tokens[places].index_fill(1, torch.arange(1, BLOCK_SIZE), mask)
        logits = head(example.tapped * factors, embedding[tokens], places)[:, 1:] @ output.T
        wanted = example.wanted(output)[in_answer[:, :-1]]
        losses = -(wanted * logits.float().log_softmax(-1)).sum(-1).mean(0)
        right = (logits[:, 0].argmax(-1) == wanted[:, 0].argmax(-1)).float().mean().item()
        return (losses * weights).sum(), right

    distillation.fit(head, examples, loss_of, epochs=epochs, rate=rate, report=report, group=2)
    head.fc.weight.data *= factors
    layout = {"speculators_model_type": "dflash", "architectures": ["DFlashDraftModel"]}
    layout |= {"block_size": BLOCK_SIZE, "mask_token_id": mask, "aux_hidden_state_layer_ids": taps}
    layout |= {"transformer_layer_config": config.to_diff_dict()}
    distillation.save(folder, head, layout, model, ids)


if __name__ == "__main__":
    distillation.main(train, __doc__, answers=1100, epochs=6)
