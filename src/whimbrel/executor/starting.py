"""Starts an engine on one rank, or on several. Only the latter imports PyTorch."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.extras import require_extra
from whimbrel.core.settings import EngineSettings
from whimbrel.distributed.ranks import Ranks
from whimbrel.engine.engine import Engine
from whimbrel.loader.device import open_backend
from whimbrel.loader.support import check_config

if TYPE_CHECKING:
    from whimbrel.executor.leader import Leader

AnyEngine: TypeAlias = "Engine | Leader"


def start_engine(
    model: str,
    checkpoint: Checkpoint,
    settings: EngineSettings,
    on_loss: Callable[[str], object] | None = None,
) -> AnyEngine:
    """Load the model on `settings.tp` ranks, and return rank 0's engine.

    The other ranks open `model` for themselves. `on_loss` is called as soon as one of them ends.
    """
    check_config(checkpoint.config, settings)
    if settings.tp == 1:
        return Engine(checkpoint, settings, open_backend(settings, checkpoint), Ranks())
    require_extra("distributed", "tp")
    follow_unless_rank_0(model, settings)
    from whimbrel.distributed.rendezvous import Rendezvous
    from whimbrel.executor.leader import Leader

    rendezvous = None if _torchrun_rank() is None else Rendezvous.of_torchrun(settings.tp)
    return Leader(model, checkpoint, settings, rendezvous, on_loss)


def follow_unless_rank_0(model: str, settings: EngineSettings) -> None:
    """Under `torchrun`, run as a follower and never return, unless this is rank 0."""
    if settings.tp > 1 and _torchrun_rank():
        require_extra("distributed", "tp")
        from whimbrel.distributed.rendezvous import Rendezvous
        from whimbrel.executor.follower import follow

        follow(Rendezvous.of_torchrun(settings.tp), model, settings, logs_errors=True)


def release_followers(settings: EngineSettings) -> None:
    """Let ranks that still wait for an engine exit, after a command that did not need one.

    If the command fails, `torchrun` ends them itself.
    """
    has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if settings.tp > 1 and _torchrun_rank() == 0 and has_store:
        from whimbrel.distributed.rendezvous import Rendezvous

        Rendezvous.of_torchrun(settings.tp).cancel()


def _torchrun_rank() -> int | None:
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    return int(os.environ["RANK"]) if all(name in os.environ for name in names) else None
