"""Distils an EAGLE-3 head for a model from the model's own answers.

    pip install torch transformers
    python examples/train_eagle3.py HuggingFaceTB/SmolLM2-135M-Instruct my-head
    whimbrel chat HuggingFaceTB/SmolLM2-135M-Instruct --speculative my-head

The folder has the layout of EAGLE-3's authors. More answers make a better head.
"""

import distillation
import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama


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


def train(model, answers, folder, *, vocabulary=8192, epochs=6, rate=2e-3, report=print):
    """`answers` are pairs of a prompt's ids and its answer's."""
    sizes, layers = model.config.to_dict(), model.config.num_hidden_layers
    taps = [2, layers // 2, layers - 1]
    kept = [key for key in llama.LlamaConfig().to_dict() if key in sizes and key != "model_type"]
    config = llama.LlamaConfig(**{key: sizes[key] for key in kept} | {"num_hidden_layers": 1})
    config._attn_implementation = "sdpa"
    examples = distillation.read_answers(model, answers, taps)
    ids = distillation.commonest_tokens(model, answers, vocabulary)
    embedding = model.get_input_embeddings().weight.detach()
    output = model.lm_head.weight.detach()[ids]
    head = Head(config)
    head.norm.load_state_dict(model.model.norm.state_dict())  # so that it starts near the model

    def loss_of(example, index):
        """A second step starts from the head's own features, as deeper draft tokens will."""
        features, losses = head.fuse(example.tapped[None].float()), []
        wanted = example.wanted(output)
        for step in range(1, 2 + index % 2):
            features = head(embedding[example.tokens[None, step:]], features[:, :-1])
            logits = head.norm(features[0, example.start - step :]) @ output.T
            losses.append(nn.functional.cross_entropy(logits, wanted))
            if step == 1:
                right = (logits.argmax(-1) == wanted.argmax(-1)).float().mean().item()
        return sum(losses), right

    distillation.fit(head, examples, loss_of, epochs=epochs, rate=rate, report=report)
    extra = {"architectures": ["LlamaForCausalLMEagle3"], "fc_norm": True}
    extra |= {"eagle_aux_hidden_state_layer_ids": taps, "tie_word_embeddings": False}
    distillation.save(folder, head, config.to_diff_dict() | extra, model, ids)


if __name__ == "__main__":
    distillation.main(train, __doc__, answers=540, epochs=4)
