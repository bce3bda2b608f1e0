"""The results of `LLM.embed` and `LLM.score`, in the shape of vLLM's."""

from dataclasses import dataclass

from whimbrel.frontend.pooling import PoolingJob
from whimbrel.ops.tensor import Array


@dataclass(eq=False)
class EmbeddingOutput:
    vector: Array  # float32 [dimensions]

    @property
    def embedding(self) -> list[float]:
        values: list[float] = self.vector.tolist()
        return values


@dataclass
class EmbeddingRequestOutput:
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ScoringRequestOutput:
    prompt_token_ids: list[int]  # of the pair; or of the document, if the score is a cosine
    outputs: ScoringOutput


def collect_embeddings(job: PoolingJob) -> list[EmbeddingRequestOutput]:
    rows = zip(job.choices, job.vectors(), strict=True)
    return [EmbeddingRequestOutput(it.prompt.tokens, EmbeddingOutput(row)) for it, row in rows]


def collect_scores(job: PoolingJob) -> list[ScoringRequestOutput]:
    rows = zip(job.choices[job.queries :], job.scores().tolist(), strict=True)
    return [ScoringRequestOutput(it.prompt.tokens, ScoringOutput(score)) for it, score in rows]
