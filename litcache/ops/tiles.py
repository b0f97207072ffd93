"""The layout that keys and scales are stored in: [heads, tiles, width, KEY_TILE], with a lane for each entry."""

from torch import Tensor

KEY_TILE = 16  # as in csrc/formats.h


def whole_tiles(entries: int) -> int:
    """The number of entries, rounded up to fill whole tiles."""
    return -(-entries // KEY_TILE) * KEY_TILE


def untile(tiles: Tensor, start: int, stop: int) -> Tensor:
    """Entries [start, stop), as [heads, entries, width]."""
    first_tile = start // KEY_TILE
    end_tile = whole_tiles(stop) // KEY_TILE
    covering = tiles[:, first_tile:end_tile].transpose(2, 3).flatten(1, 2)
    skipped = first_tile * KEY_TILE
    return covering[:, start - skipped : stop - skipped]


def write_tiled(tiles: Tensor, start: int, entries: Tensor) -> None:
    """The inverse of `untile`. It writes a part of a tile, then whole tiles, then a part again."""
    by_entry = tiles.transpose(2, 3)
    while count := entries.size(1):
        tile, lane = divmod(start, KEY_TILE)
        if lane or count < KEY_TILE:
            count = min(count, KEY_TILE - lane)
            by_entry[:, tile, lane : lane + count] = entries[:, :count]
        else:
            count -= count % KEY_TILE
            by_entry[:, tile : tile + count // KEY_TILE] = entries[:, :count].unflatten(1, (-1, KEY_TILE))
        start += count
        entries = entries[:, count:]
