"""A radix tree over token ids, which finds the texts that begin as a prompt does."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from litcache.caches.history import common_length


@dataclass(eq=False)
class Node:
    """A beginning that one or more texts have.

    Attributes:
        edge: Its tokens after its parent's.
        holders: The keys of the texts that begin so, the latest last.
        uses: How many prompts have parted from another text here.
        last_used: When the last one did.
    """

    edge: list[int]
    length: int
    holders: dict[str, None] = field(default_factory=dict)
    children: dict[int, "Node"] = field(default_factory=dict)  # by the first token of their edges
    uses: int = 0
    last_used: int = 0

    @property
    def is_branch_point(self) -> bool:
        return self.uses > 0


class PrefixTree:
    """Texts by key. A node lasts as long as any text passes through it."""

    def __init__(self) -> None:
        self._root = Node([], 0)
        self._texts: dict[str, list[int]] = {}

    def __len__(self) -> int:
        return len(self._texts)

    def text(self, key: str) -> list[int]:
        return self._texts[key]

    def path(self, key: str) -> list[Node]:
        """The nodes of a text, from its first to the one where it ends."""
        return [node for node, _ in self.walk(self._texts.get(key, ()))]

    def walk(self, tokens: Sequence[int]) -> list[tuple[Node, int]]:
        """The nodes whose edges these tokens enter, each with the length up to which they agree."""
        entered = []
        node = self._root
        while node.length < len(tokens) and tokens[node.length] in node.children:
            start = node.length
            node = node.children[tokens[start]]
            agreed = start + common_length(node.edge, tokens[start : node.length])
            entered.append((node, agreed))
            if agreed < node.length:
                break
        return entered

    def longest_common(self, tokens: Sequence[int]) -> int:
        """The longest beginning that these tokens share with any text."""
        return max((agreed for _, agreed in self.walk(tokens)), default=0)

    def put(self, key: str, tokens: Sequence[int]) -> None:
        """Adds a text, or replaces the key's. The nodes that both have stay, with their counts."""
        old_text = self._let_go(key)
        self._texts[key] = list(tokens)
        self.node_at(self._texts[key])
        for node in self.path(key):
            node.holders[key] = None
        self._prune(old_text)

    def remove(self, key: str) -> None:
        self._prune(self._let_go(key))

    def node_at(self, tokens: list[int]) -> Node:
        """The node that ends just where these tokens do. It is made if there is none."""
        node = self._root
        for child, agreed in self.walk(tokens):
            node = child if agreed == child.length else _split(node, child, agreed)
        if node.length == len(tokens):
            return node
        leaf = Node(tokens[node.length :], len(tokens))
        node.children[leaf.edge[0]] = leaf
        return leaf

    def _let_go(self, key: str) -> list[int]:
        """Takes a text out of its nodes, which stay for now, and returns it."""
        for node in self.path(key):
            node.holders.pop(key, None)
        return self._texts.pop(key, [])

    def _prune(self, tokens: list[int]) -> None:
        """Cuts off the first node along these tokens that no text passes through any more, with all below it."""
        node = self._root
        for child, _ in self.walk(tokens):
            if not child.holders:
                del node.children[child.edge[0]]
                return
            node = child


def _split(parent: Node, child: Node, length: int) -> Node:
    """Puts a new node into the edge between two."""
    cut = length - parent.length
    middle = Node(child.edge[:cut], length, dict(child.holders))
    child.edge = child.edge[cut:]
    middle.children[child.edge[0]] = child
    parent.children[middle.edge[0]] = middle
    return middle
