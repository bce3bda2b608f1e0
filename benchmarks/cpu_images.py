"""Time to first token for a question about an image, beside transformers and llama.cpp.

    python benchmarks/cpu_images.py [ENGINE ...] [--gguf MODEL MMPROJ]

The model is SmolVLM-256M. Each time runs from the image's pixels to the first token, with nothing
cached, and counts only if the token is the right one. llama.cpp needs llama-cpp-python, and the two
files that its convert_hf_to_gguf.py writes without and with --mmproj.
"""

import argparse
import ctypes
import time
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw

from whimbrel import LLM, SamplingParams
from whimbrel.core.host import usable_cores

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION, ANSWER = "What colour is the circle? Answer in one word.", "red"
ENGINES = [
    *("whimbrel:int8", "whimbrel:bfloat16"),
    *("transformers:bfloat16", "transformers:float32", "llama.cpp"),
]

FirstToken = Callable[[Image.Image], str]


def chat(image: Image.Image) -> list[dict]:
    content = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": content}]


def whimbrel(form: str, options: argparse.Namespace) -> FirstToken:
    flags = {"quantization" if form == "int8" else "dtype": form, "threads": options.threads}
    llm = LLM(MODEL, device="cpu", prefix_cache=False, **flags)
    params = SamplingParams(max_tokens=1, temperature=0)
    return lambda image: llm.chat(chat(image), params, use_tqdm=False)[0].outputs[0].text


def transformers(form: str, options: argparse.Namespace) -> FirstToken:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(options.threads)
    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=form)

    def first_token(image: Image.Image) -> str:
        text = processor.apply_chat_template(chat(image), add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt")
        return processor.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1:])

    return first_token


def llama_cpp(_: str, options: argparse.Namespace) -> FirstToken:
    from llama_cpp import Llama, llama_get_logits_ith, llama_pos, mtmd_cpp

    threads = {"n_threads": options.threads, "n_threads_batch": options.threads}
    llm = Llama(options.gguf[0], n_ctx=2048, flash_attn=True, verbose=False, **threads)
    params = mtmd_cpp.mtmd_context_params_default()
    params.n_threads = options.threads
    tower = mtmd_cpp.mtmd_init_from_file(options.gguf[1].encode(), llm.model, params)
    marker = mtmd_cpp.mtmd_default_marker().decode()
    text = f"<|im_start|>User:{marker}{QUESTION}<end_of_utterance>\nAssistant:".encode()
    prompt = mtmd_cpp.mtmd_input_text(text=text, text_len=len(text), parse_special=True)

    def first_token(image: Image.Image) -> str:
        llm._ctx.kv_cache_clear()
        pixels = np.ctypeslib.as_ctypes(np.array(image).ravel())
        bitmaps = (mtmd_cpp.mtmd_bitmap_p_ctypes * 1)(
            mtmd_cpp.mtmd_bitmap_init(*image.size, pixels)
        )
        chunks, end = mtmd_cpp.mtmd_input_chunks_init(), ctypes.byref(llama_pos())
        assert not mtmd_cpp.mtmd_tokenize(tower, chunks, ctypes.byref(prompt), bitmaps, 1)
        assert not mtmd_cpp.mtmd_helper_eval_chunks(tower, llm.ctx, chunks, 0, 0, 512, True, end)
        logits = np.ctypeslib.as_array(llama_get_logits_ith(llm.ctx, -1), [llm.n_vocab()])
        return llm.detokenize([int(logits.argmax())]).decode()

    return first_token


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("engines", nargs="*", metavar="ENGINE", help=", ".join(ENGINES))
    parser.add_argument("--gguf", nargs=2, metavar=("MODEL", "MMPROJ"))
    parser.add_argument("--size", nargs=2, type=int, default=(640, 480), metavar=("W", "H"))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--runs", type=int, default=2)
    options = parser.parse_args()
    image = Image.new("RGB", tuple(options.size), "white")
    ImageDraw.Draw(image).circle((image.width / 2, image.height / 2), min(image.size) / 3, "red")

    openers = {"whimbrel": whimbrel, "transformers": transformers, "llama.cpp": llama_cpp}
    best = []
    for engine in options.engines or ENGINES[: None if options.gguf else -1]:
        name, _, form = engine.partition(":")
        first_token, times = openers[name](form, options), []
        for _ in range(options.runs):
            started = time.perf_counter()
            token = first_token(image)
            times.append(time.perf_counter() - started)
            if token.strip().lower() != ANSWER:
                raise SystemExit(f"{engine} answered {token!r}")
        best.append(min(times))
        print(f"{engine:24}{best[-1]:6.2f} s ({best[-1] / best[0]:.2f}x the first)", flush=True)


if __name__ == "__main__":
    main()
