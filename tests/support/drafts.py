"""Random draft heads, and what they should compute, from transformers' own layers."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from tests.support.tiny import edit_config, randomized, save


class RandomHead(nn.Module):
    """`kind` is eagle, eagle3 or mtp. The flags are those of a head's config."""

    def __init__(self, target, kind, **flags):
        super().__init__()
        self.kind, self.flags, self.targets = kind, flags, [target]
        config, width = copy.deepcopy(target.config), target.config.hidden_size
        index = config.num_hidden_layers - 1 if kind == "mtp" else 0
        self.is_qwen = hasattr(config, "linear_num_key_heads")
        if self.is_qwen:
            config.layer_types[index] = "full_attention"
        self.layer = type(target.model.layers[0])(config, index)
        self.fc = nn.Linear((3 if kind == "eagle3" else 2) * width, width, bias=kind == "eagle")
        norm = type(target.model.norm) if self.is_qwen else nn.RMSNorm
        self.norms = nn.ModuleList(norm(n * width, config.rms_norm_eps) for n in (1,) * 6 + (3,))
        self.ids = torch.arange(config.vocab_size)
        if kind == "eagle3":
            self.ids = self.ids[3::2]
            self.lm_head = nn.Linear(width, len(self.ids), bias=False)
            for name in ("q_proj", "k_proj", "v_proj"):
                rows = getattr(self.layer.self_attn, name).out_features
                setattr(self.layer.self_attn, name, nn.Linear(2 * width, rows, bias=False))
        randomized(self)

    @torch.no_grad()
    def draft_tokens(self, tokens, count):
        """A greedy chain after `tokens`."""
        (target,), flags, tokens = self.targets, self.flags, list(tokens)
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        features = states[-1]
        if self.kind == "eagle3":
            parts = [states[tap] for tap in (0, 2, 1)]
            if flags.get("fc_norm"):
                parts = [norm(part) for norm, part in zip(self.norms[3:], parts, strict=False)]
            joined = torch.cat(parts, -1)
            features = self.fc(self.norms[6](joined) if flags.get("norm_before_fc") else joined)
        for _ in range(count):
            hidden, carried = self._run(
                target.model.embed_tokens(torch.tensor([tokens[1:]])), features
            )
            head = self.lm_head if self.kind == "eagle3" else target.lm_head
            tokens.append(int(self.ids[head(hidden[0, -1]).argmax()]))
            features = torch.cat([features, carried[:, -1:]], 1)
        return tokens[-count:]

    def _run(self, embedded, features):
        layer, flags, (first, second, last, *_) = self.layer, self.flags, self.norms
        is_normed = self.kind == "mtp" or flags.get("layernorms")
        if self.kind == "eagle3":
            x = torch.cat([layer.input_layernorm(embedded), second(features)], -1)
            u = second(features) if flags.get("norm_before_residual") else features
        else:
            parts = (
                first(embedded) if is_normed else embedded,
                second(features) if self.kind == "mtp" else features,
            )
            u = self.fc(torch.cat(parts, -1))
            x = layer.input_layernorm(u) if is_normed else u
        length = x.shape[1]
        angles = self.targets[0].model.rotary_emb(x, torch.arange(length)[None])
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        u = u + layer.self_attn(x, position_embeddings=angles, attention_mask=mask)[0]
        u = u + layer.mlp(layer.post_attention_layernorm(u))
        hidden = last(u) if is_normed or self.kind == "eagle3" else u
        return hidden, u if self.kind == "eagle3" and not flags.get("norm_output") else hidden

    def _tensors(self, layer, fc, norms):
        named = {f"{layer}{name}": each for name, each in self.layer.state_dict().items()}
        named |= {f"{fc}.{name}": each for name, each in self.fc.state_dict().items()}
        return named | {
            f"{name}.weight": self.norms[i].weight.data for i, name in enumerate(norms) if name
        }

    def save_into(self, folder):
        """As the MTP layer of the checkpoint in `folder`."""
        layer = f"model.layers.{self.targets[0].config.num_hidden_layers}."
        names = [layer + name for name in ("enorm", "hnorm", "shared_head.norm")]
        tensors = self._tensors(layer, f"{layer}eh_proj", names)
        if self.is_qwen:
            names = [
                f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
            ]
            tensors = self._tensors("mtp.layers.0.", "mtp.fc", names)
        save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
        if self.targets[0].config.model_type != "qwen3_next":  # which does not declare it
            key = "mtp_num_hidden_layers" if self.is_qwen else "num_nextn_predict_layers"
            edit_config(folder, **{key: 1})
        return "mtp"

    def save(self, folder, *, speculators=False):
        folder.mkdir()
        layer = self.targets[0].config.to_diff_dict() | {"num_hidden_layers": 1}
        config = dict(self.flags)
        if self.kind == "eagle3":
            prefix = "layers.0." if speculators else "midlayer."
            norms = (
                None,
                f"{prefix}hidden_norm",
                "norm",
                *(self.flags.get("fc_norm") and f"fc_norm.{i}" for i in range(3)),
                self.flags.get("norm_before_fc") and "input_norm",
            )
            tensors = self._tensors(prefix, "fc", norms) | {
                "lm_head.weight": self.lm_head.weight.data
            }
            tensors["d2t"], config["draft_vocab_size"] = (
                self.ids - torch.arange(len(self.ids)),
                len(self.ids),
            )
            tensors["t2d"] = torch.isin(torch.arange(layer["vocab_size"]), self.ids)
            key = "eagle_aux_hidden_state_layer_ids"
            config |= {key: [0, 2, 1]} if speculators else {"eagle_config": {key: [-1, 1, 0]}}
        else:
            names = ("transformer.", "fusion_fc") if speculators else ("layers.0.", "fc")
            if self.flags.get("layernorms"):
                norms = "embedding_layernorm", None, "pre_lm_head_layernorm"
                tensors = self._tensors(*names, norms)
            else:
                tensors = self._tensors(*names, ())
                del tensors[f"{names[0]}input_layernorm.weight"]
        if speculators:
            config |= {"speculators_model_type": self.kind, "transformer_layer_config": layer}
            save_file(tensors, folder / "model.safetensors")
        else:
            config |= layer
            torch.save(tensors, folder / "pytorch_model.bin")
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)


class RandomBlockHead(nn.Module):
    """A DFlash drafter of two layers. `rules` give each its window, and whether it is causal."""

    MASK, TAPS = 201, (2, 1)  # the latter as layers' inputs

    def __init__(self, target, rules=((None, False),) * 2, ids=None, from_anchor=False, **sizes):
        super().__init__()
        self.targets, self.rules, self.ids, self.from_anchor = [target], rules, ids, from_anchor
        width = target.config.hidden_size
        sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16} | sizes
        sizes |= {"vocab_size": target.config.vocab_size, "hidden_size": width}
        self.config = config = qwen3.Qwen3Config(intermediate_size=64, num_hidden_layers=2, **sizes)
        config._attn_implementation = "sdpa"
        self.layers = nn.ModuleList(qwen3.Qwen3DecoderLayer(config, index) for index in range(2))
        self.fc = nn.Linear(len(self.TAPS) * width, width, bias=False)
        self.hidden_norm, self.norm = (qwen3.Qwen3RMSNorm(width) for _ in range(2))
        if ids is not None:
            self.embed_tokens = nn.Embedding(config.vocab_size, width)
            self.lm_head = nn.Linear(width, len(ids), bias=False)
        randomized(self)

    @torch.no_grad()
    def logits(self, tokens, count):
        """Of the `count` tokens after `tokens`."""
        (target,), known = self.targets, len(tokens) - 1
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        context = self.hidden_norm(self.fc(torch.cat([states[tap] for tap in self.TAPS], -1)))
        embed = getattr(self, "embed_tokens", target.model.embed_tokens)
        x = embed(torch.tensor([tokens[-1:] + [self.MASK] * (count - self.from_anchor)]))
        places = torch.arange(known + x.shape[1])
        angles = qwen3.Qwen3RotaryEmbedding(self.config)(x, places[None])
        back = places[:, None] - places
        for layer, (window, causal) in zip(self.layers, self.rules, strict=True):
            sees = (back.abs() < (window or len(places))) & ((back >= 0) | (not causal))
            both = torch.cat([context, layer.input_layernorm(x)], 1)
            x = x + layer.self_attn(both, angles, sees[None, None])[0][:, known:]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return getattr(self, "lm_head", target.lm_head)(self.norm(x[0, -count:]))

    def draft_tokens(self, tokens, count):
        best = self.logits(tokens, count).argmax(-1)
        return (best if self.ids is None else self.ids[best]).tolist()

    def save(self, folder, **keys):
        """With `ids`, in the layout of `speculators`. `keys` go where that or the other nests."""
        folder.mkdir()
        tensors, layer = self.state_dict(), self.config.to_dict()
        config = {"architectures": ["DFlashDraftModel"], "block_size": 6}
        if self.ids is None:
            own = {"mask_token_id": self.MASK, "target_layer_ids": [tap - 1 for tap in self.TAPS]}
            layers = self.targets[0].config.num_hidden_layers
            config = layer | config | {"dflash_config": own | keys, "num_target_layers": layers}
        else:
            config |= {"speculators_model_type": "dflash", "transformer_layer_config": layer | keys}
            config |= {"mask_token_id": self.MASK, "aux_hidden_state_layer_ids": self.TAPS}
            config |= {"draft_vocab_size": len(self.ids), "sample_from_anchor": self.from_anchor}
            tensors["d2t"] = self.ids - torch.arange(len(self.ids))
            tensors["t2d"] = torch.isin(torch.arange(self.config.vocab_size), self.ids)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)


def random_head(target, kind):
    return RandomBlockHead(target) if kind == "dflash" else RandomHead(target, kind)


def unloadable(model, folder):
    """Saves it without its weights, so that any other error shows that it came before them."""
    save_file({"unused": torch.zeros(1)}, save(model, folder) / "model.safetensors")
    return folder


def first_draft_tokens(engine):
    """Of the first request in the last cycle of a chain."""
    (tree,) = engine._speculator._trees.values()
    return engine.ops.read(tree.tokens)()[0].tolist()
