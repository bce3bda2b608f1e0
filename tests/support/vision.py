"""Tiny random checkpoints that read images. transformers writes them, and is their oracle."""

import base64
import copy
import io
import json
import re
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import toy
from tests.support.tiny import FAMILIES, SIZES, randomized
from whimbrel import LLM, SamplingParams

IMAGE, OPEN, CLOSE = "<image>", "<|open|>", "<|close|>"
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
_SPECIAL = [IMAGE, OPEN, CLOSE, "<fake_token_around_image>", "<global-img>", *_TILES]
TOKENIZER = toy.byte_tokenizer(_SPECIAL)
_IMAGE, _OPEN, _CLOSE = map(TOKENIZER.token_to_id, (IMAGE, OPEN, CLOSE))

# Like most real templates, it shows image parts only in the user's turns.
_TEMPLATE = """\
{%- for message in messages %}{{ message.role }}:
{%- if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content %}
{%- if part.type == 'text' %}{{ part.text }}{% elif message.role == 'user' %}MARKUP{% endif %}
{%- endfor %}{% endif %}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{{- eos_token }}{% endfor %}
{%- if add_generation_prompt %}assistant:{% endif %}"""

# Real towers have heads of 72 and MLPs of 3,420, which fit no tile either.
_TOWER = {"hidden_size": 48, "intermediate_size": 52, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64}
_QWEN3 = _QWEN | {"num_position_embeddings": 25}
_DEEPSTACK = _QWEN3 | {"deepstack_visual_indexes": [1, 2]}
_QWEN_TOP = {"vision_start_token_id": _OPEN, "vision_end_token_id": _CLOSE}
_QWEN_PROCESSOR = "qwen2_vl.Qwen2VL", {"patch_size": 4, "min_pixels": 256, "max_pixels": 3072}


def _edge(pixels):
    return {"longest_edge": pixels}


def _mrope(*section, **more):
    return {"rope_parameters": {"rope_theta": 100.0, "mrope_section": list(section), **more}}


_QWEN3_TEXT = {"num_hidden_layers": 3, "head_dim": 16} | _mrope(4, 2, 2)
# The text config, the vision config, config.json's top level, the processor, and an image's markup.
VISION_FAMILIES = {
    "idefics3": (
        {"model_type": "llama"},
        _SIGLIP | {"image_size": 32},
        {"scale_factor": 2},
        ("idefics3.Idefics3", {"size": _edge(90), "max_image_size": _edge(32)}),
        IMAGE,
    ),
    "qwen2_5_vl": (
        _mrope(2, 3, 3),
        _QWEN | {"window_size": 24, "fullatt_block_indexes": [1]},
        _QWEN_TOP, _QWEN_PROCESSOR, OPEN + IMAGE + CLOSE,
    ),
    "qwen3_vl": (_QWEN3_TEXT, _DEEPSTACK, _QWEN_TOP, _QWEN_PROCESSOR, OPEN + IMAGE + CLOSE),
    "qwen3_vl_moe": (
        _QWEN3_TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
        _DEEPSTACK, _QWEN_TOP, _QWEN_PROCESSOR, OPEN + IMAGE + CLOSE,
    ),
    "qwen3_5": (
        FAMILIES["qwen3_5_text"] | _mrope(2, 1, 1, partial_rotary_factor=0.25),
        _QWEN3, _QWEN_TOP, _QWEN_PROCESSOR, OPEN + IMAGE + CLOSE,
    ),
    "gemma3": (
        FAMILIES["gemma3_text"] | {"final_logit_softcapping": None},
        _SIGLIP | {"image_size": 32, "vision_use_head": False},
        {"mm_tokens_per_image": 16, "boi_token_index": _OPEN, "eoi_token_index": _CLOSE},
        ("gemma3.Gemma3", {"size": {"height": 32, "width": 32}}),
        OPEN,
    ),
    "gemma4": (
        FAMILIES["gemma4_text"] | {
            "use_bidirectional_attention": "vision",
            "sliding_window": 72,
            "vocab_size_per_layer_input": 320,
            "pad_token_id": 3,
        },
        _SIGLIP | {
            "num_key_value_heads": 1,
            "head_dim": 16,
            "pooling_kernel_size": 2,
            "position_embedding_size": 160,
            "use_clipped_linears": True,
            "standardize": True,
        },
        {"boi_token_id": _OPEN, "eoi_token_id": _CLOSE},
        ("gemma4.Gemma4", {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
        IMAGE,
    ),
    "gemma4_unified": (
        {
            "use_bidirectional_attention": "vision",
            "sliding_window": 72,
            "layer_types": ["full_attention", "sliding_attention", "full_attention"],
            "num_hidden_layers": 3,
            "head_dim": 16,
            "global_head_dim": 32,
            "pad_token_id": 3,
        },
        {"mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 70, "patch_size": 2},
        {"boi_token_id": _OPEN, "eoi_token_id": _CLOSE},
        ("gemma4.Gemma4", {"patch_size": 2, "max_soft_tokens": 70}),
        IMAGE,
    ),
}  # fmt: skip
SMALL = {"max_num_batched_tokens": 80, "max_num_seqs": 4, "max_total_tokens": 2048, "threads": 1}
# The oracle cannot read an answer that has an image token.
SCORED = SamplingParams(max_tokens=4, seed=1, logprobs=3, logit_bias={_IMAGE: -100})


@dataclass
class Oracle:
    """A checkpoint's folder, with transformers' model and image processor for it."""

    folder: Path
    model: torch.nn.Module
    processor: object

    def open(self, **flags):
        return LLM(self.folder, **{"device": "cpu", "dtype": "float32"} | SMALL | flags)

    def logprobs(self, tokens, images):
        """`[len(tokens), vocab]`: row i is the distribution of token i + 1."""
        ids, kind = torch.tensor([tokens]), self.model.config.model_type
        inputs = dict(self.processor(images, return_tensors="pt"))
        inputs = {name: it for name, it in inputs.items() if not name.startswith("num_")}
        if kind != "idefics3":
            name = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
            inputs[name] = (ids == _IMAGE).int()
        if kind == "gemma4_unified":  # whose `forward` alone also unmasks images on full layers
            rows, config = self.model.get_input_embeddings()(ids), self.model.config
            masks = self.model.create_masks_for_generate
            inputs["attention_mask"] = masks(config, rows, None, None, None, inputs[name])
        with torch.no_grad():
            return self.model(input_ids=ids, **inputs).logits[0].float().log_softmax(-1).numpy()

    def check(self, result, images, tolerance=1e-3):
        """Every logprob in a result of `LLM` is that of transformers."""
        prompt, (answer,) = result.prompt_token_ids, result.outputs
        expected = self.logprobs([*prompt, *answer.token_ids], images)
        rows = [*enumerate((result.prompt_logprobs or [])[1:])]
        for row, scores in [*rows, *enumerate(answer.logprobs, len(prompt) - 1)]:
            values = [score.logprob for score in scores.values()]
            np.testing.assert_allclose(values, expected[row, list(scores)], rtol=0, atol=tolerance)


def tiny_vision(kind, folder):
    text, vision, top, (processor_name, options), markup = copy.deepcopy(VISION_FAMILIES[kind])
    top["image_token_index" if kind == "gemma3" else "image_token_id"] = _IMAGE
    text = SIZES | {"vocab_size": 280} | text
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **top)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, dtype=torch.float32, attn_implementation="eager"
    )
    _randomize_tower(randomized(model)).save_pretrained(folder)

    module, name = processor_name.split(".")
    module = import_module(f"transformers.models.{module}.image_processing_pil_{module}")
    processor = getattr(module, f"{name}ImageProcessorPil")(**options)
    processor.save_pretrained(folder)
    if kind == "gemma4_unified":  # whose own processor joins each cell's patches, in torchvision
        processor.patch_size, processor.pooling_kernel_size = 3 * processor.patch_size, 1
    TOKENIZER.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": toy.EOS, "chat_template": _TEMPLATE.replace("MARKUP", markup)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Oracle(folder, model, processor)


def _randomize_tower(model):
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name.endswith(("_min", "_max")):
                tensor.uniform_(1.5, 3).mul_(-1 if name.endswith("_min") else 1)
            elif re.search(r"std_bias|std_scale|ln_q|embed_vision.(patch_ln|pos_)", name):
                tensor.normal_(1, 0.3)
            elif "patch_embed" in name and tensor.ndim > 3:
                tensor.normal_(0, tensor[0].numel() ** -0.5)
    return model


def picture(width, height, seed=0):
    """Blotches of colour, so that no two patches and no two rotations are alike."""
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else encoded(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*content):
    """A conversation of one turn, from texts and images."""
    parts = [
        {"type": "text", "text": it} if isinstance(it, str) else {"type": "image", "image": it}
        for it in content
    ]
    return [{"role": "user", "content": parts}]


def scores(result):
    """Each choice's tokens and logprobs, for comparing bit for bit."""
    return [
        (list(it.token_ids), [{id: s.logprob for id, s in row.items()} for row in it.logprobs])
        for it in result.outputs
    ]


def check_family(oracle, tolerance=1e-3, tail="", **flags):
    """Compare with transformers on a wide and a tall image in one prompt: cold, then on a hit."""
    images = [picture(75, 41), picture(30, 50, seed=1)]
    chat = asking("Is", images[0], "the same as", images[1], "or is it not?" + tail)
    scoring = replace(SCORED, prompt_logprobs=2)
    with oracle.open(**flags) as llm:
        cold, warm = (llm.chat(chat, params, use_tqdm=False)[0] for params in (scoring, SCORED))
    assert warm.num_cached_tokens > 0
    oracle.check(cold, images, tolerance)
    oracle.check(warm, images, tolerance)
