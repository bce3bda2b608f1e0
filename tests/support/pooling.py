"""Tiny random models that embed or score, with a tokenizer of one token for each word."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

LIMIT = 160  # tokens, so that a text spans two of the CPU's blocks of keys
WORDS = [f"w{index}" for index in range(90)]
SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"]
PAIR_TEMPLATE = (
    "{% set by = dict(messages | groupby('role')) %}[CLS] "
    "{{ by.system[0].content if by.system else 'w9' }} w1 {{ by.query[0].content }} "
    "w2 {{ by.document[0].content }} [SEP] w3"
)
FAMILIES = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1},
    "modernbert": {"local_attention": 16, "cls_token_id": 2, "sep_token_id": 3},
    "nomic_bert": {},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 32},
}


def texts(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, length)) for length in lengths]


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, *kinds):
    """Write modules.json as versions before 5 did, for a Transformer and then `kinds`."""
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, 1))]
    rows = [
        {
            "idx": at,
            "name": str(at),
            "path": paths[at],
            "type": f"sentence_transformers.models.{it}",
        }
        for at, it in enumerate(["Transformer", *kinds])
    ]
    write_json(folder / "modules.json", rows)


def write_model(folder, family, head="AutoModel", template=None, **options):
    """Save a transformer, under the `head` that this class of transformers' gives it."""
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=96,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=2,
        max_position_embeddings=LIMIT + 2,
        pad_token_id=1,
        bos_token_id=2,
        eos_token_id=3,
        **FAMILIES[family] | options,
    )
    torch.manual_seed(0)
    model = getattr(transformers, head).from_config(config)
    for name, values in model.named_parameters():  # large, so that every part shows in the result
        is_gain = "norm" in name.lower() and name.endswith("weight")
        values.data.normal_(float(is_gain), 0.15)
    model.save_pretrained(folder)

    ids = {word: id for id, word in enumerate([*SPECIAL, *WORDS, "yes", "no"])}
    inner = Tokenizer(models.WordLevel(ids, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if not template:
        inner.post_processor = processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
        )
    has_types = family in ("bert", "nomic_bert")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        model_max_length=LIMIT,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * has_types],
        chat_template=template,
        **{f"{token[1:-1].lower()}_token": token for token in SPECIAL},
    ).save_pretrained(folder)
    return folder


def write_embedder(folder, family):
    """Save a model that pools by the mean, or a causal one by its last token, and normalises."""
    write_modules(write_model(folder, family), "Pooling", "Normalize")
    is_causal = family == "qwen3"
    modes = {"pooling_mode_lasttoken": is_causal, "pooling_mode_mean_tokens": not is_causal}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 64, **modes})
    return folder


def write_cross_encoder(folder, family, **options):
    return write_model(
        folder, family, "AutoModelForSequenceClassification", num_labels=1, **options
    )


def write_causal_reranker(folder):
    write_model(folder, "qwen3", "AutoModelForCausalLM", PAIR_TEMPLATE)
    write_modules(folder, "LogitScore")
    write_json(folder / "1_LogitScore/config.json", {"true_token_id": 94, "false_token_id": 95})
    return folder


def embed(llm, inputs, **options):
    return np.array([it.outputs.embedding for it in llm.embed(inputs, use_tqdm=False, **options)])


def score(llm, queries, documents, **options):
    results = llm.score(queries, documents, use_tqdm=False, **options)
    return np.array([it.outputs.score for it in results])
