"""Opens the tiers of the prefix cache that the flags ask for."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from whimbrel.core import host
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import CACHE_SIZE, Capacity, EngineSettings
from whimbrel.layers.scope import Cache, Scope
from whimbrel.runner.page_data import PageData
from whimbrel.tiers.disk import Disk, size_on_disk
from whimbrel.tiers.store import PageStore

if TYPE_CHECKING:
    from whimbrel.tiers.wire import Peer

logger = logging.getLogger(__name__)


class Tiers(NamedTuple):
    """One rank's pages on the device, and where they go from there."""

    device: PageData
    store: PageStore
    identity: bytes  # of the model, which with a page's group and hash decides its bytes
    peer: "Peer | None"  # that computes a decode server's prompts


def open_disk(settings: EngineSettings) -> Disk | None:
    """Make or check the folder. This comes before the weights, so that a refusal is quick."""
    if not settings.cache_dir:
        return None
    return Disk(settings.cache_dir, settings.cache_size or CACHE_SIZE)


def open_peer(settings: EngineSettings) -> "Peer | None":
    """Read a decode server's key. This too comes before the weights."""
    if settings.role != "decode":
        return None
    from whimbrel.tiers.wire import Peer, Tls  # importing TLS takes some time

    return Peer(settings.transfer_endpoint, Tls(str(settings.transfer_key), is_server=False))


def open_tiers(
    settings: EngineSettings,
    scope: Scope,
    capacity: Capacity,
    caches: Sequence[Cache],
    disk: Disk | None,
    peer: "Peer | None",
    sample: bytes,
) -> Tiers | None:
    """`caches` are the model's own, since a draft fills its again. `sample` is `Rounding`'s."""
    host_limit = settings.host_cache_size or 0
    if not (disk or host_limit or settings.role):
        return None
    if capacity.whole_prompts or any(cache.spec.kind == "encoder" for cache in caches):
        logger.warning("cache_dir and host_cache_size do nothing for a model with an encoder")
        return None
    device = PageData(scope.ops, caches, capacity)
    least = sum(map(size_on_disk, device.sizes))
    for name in "cache_size", "host_cache_size":
        if (size := getattr(settings, name)) and size < least:
            raise SettingsError(
                f"{name} is {size} bytes, but a page takes {least}: give one like 8G"
            )
    if host_limit > (free := host.free_memory()):
        sizes = f"{host_limit / 2**20:.0f} MiB, but {free / 2**20:.0f} MiB is free"
        raise SettingsError(f"host_cache_size is {sizes}")
    identity = b""
    if disk or settings.role:
        from whimbrel.loader.identity import model_identity  # its imports take some time

        identity = model_identity(settings, scope, capacity, caches, disk, sample)
    if disk:
        logger.info("saved cache: up to %.0f MiB in %s", disk.limit / 2**20, disk.folder)
    return Tiers(device, PageStore(disk, host_limit), identity, peer)
