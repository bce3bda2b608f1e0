"""Trains a small model with TRL's GRPO on a CPU, with Whimbrel writing the rollouts.

    pip install trl datasets
    python examples/train_grpo.py [--steps N]

The reward is the share of digits in an answer, so the model learns to write numbers.
"""

import argparse
import statistics
import tempfile

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from whimbrel import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = "rivers", "chess", "bread", "comets", "violins", "deserts", "trains", "bees"
TOKENS, SAMPLES = 12, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16)
    steps = parser.parse_args().steps
    llm = LLM(MODEL, device="cpu", logprobs_mode="processed_logprobs", max_model_len=256, seed=0)
    rewards = []

    def roll_out(prompts: list[str], trainer: GRPOTrainer) -> dict[str, list]:
        """TRL has repeated each prompt already, once for each of its samples."""
        llm.update_weights(trainer.model.named_parameters())
        params = SamplingParams(
            max_tokens=TOKENS, temperature=trainer.temperature, logprobs=0, detokenize=False
        )
        results = llm.generate(prompts, params, use_tqdm=False)
        answers = [result.outputs[0] for result in results]
        return {
            "prompt_ids": [result.prompt_token_ids for result in results],
            "completion_ids": [answer.token_ids for answer in answers],
            "logprobs": [
                [row[id].logprob for id, row in zip(it.token_ids, it.logprobs, strict=True)]
                for it in answers
            ],
        }

    def share_of_digits(completions: list[str], **_: object) -> list[float]:
        scores = [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]
        rewards.append(statistics.mean(scores))
        print(f"step {len(rewards)}: reward {rewards[-1]:.2f}", flush=True)
        return scores

    with llm, tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            max_steps=steps,
            learning_rate=5e-5,
            lr_scheduler_type="constant",
            num_generations=SAMPLES,
            per_device_train_batch_size=2 * SAMPLES,
            max_completion_length=TOKENS,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        prompts = Dataset.from_dict({"prompt": [f"Here is a fact about {it}. In" for it in TOPICS]})
        GRPOTrainer(
            MODEL, share_of_digits, config, train_dataset=prompts, rollout_func=roll_out
        ).train()
    print(f"the reward went from {rewards[0]:.2f} to {rewards[-1]:.2f}")


if __name__ == "__main__":
    main()
