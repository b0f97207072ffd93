"""The kernels' side of each strategy, which its author does not see."""

from litcache.caches.base import KVCache, LayerSpec
from litcache.caches.drivers.base import Driver
from litcache.caches.drivers.dense import DenseDriver, ShardedDriver
from litcache.caches.drivers.evicting import EvictingDriver, WindowDriver
from litcache.caches.drivers.recurrent import RecurrentDriver

__all__ = ["Driver", "driver_for"]

_DRIVERS = (WindowDriver, EvictingDriver, ShardedDriver, DenseDriver, RecurrentDriver, Driver)  # most specific first


def driver_for(strategy: KVCache, layer: LayerSpec) -> Driver:
    driver_class = next(each for each in _DRIVERS if isinstance(strategy, each.strategy_class))
    return driver_class(strategy, layer)
