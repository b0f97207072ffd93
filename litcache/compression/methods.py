"""The built-in methods: four as they are published, and the one that measures best."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.caches.entries import Entries
from litcache.caches.policies import SINKS
from litcache.compression.base import Compressor
from litcache.compression.probes import CHUNK_TOKENS, Probe, ProbeContext, in_span, repetitions
from litcache.errors import CacheError, check_integer
from litcache.ops.attention import attention_scores, share_beside_sinks

_QUERIES_AT_ONCE = 128
_SMOOTHING_WIDTH = 5
_FUTURE_POSITIONS = 512
_RECENT_TOKENS = 16
_MAX_RECENT_SHARE = 1 / 16  # of a short text, so that its latest tokens do not crowd out the rest


def _is_sink(entries: Entries) -> Tensor:
    return entries.held & (entries.positions < SINKS)


class KeyDiff(Compressor):
    """Keeps the keys that are least like the average key. It needs no queries, and so is almost free."""

    def score(self, entries: Entries) -> Tensor:
        average = F.normalize(entries.keys, dim=-1).mean(1, keepdim=True)
        return -F.cosine_similarity(entries.keys, average, dim=-1)


class SnapKV(Compressor):
    """Keeps the latest tokens, and the neighbourhoods that they attend to."""

    uses_attention = True

    def __init__(self, across: str | None = None, refit: bool | None = None, observed_tokens: int = 64) -> None:
        super().__init__(across, refit)
        check_integer("observed_tokens", observed_tokens, error=CacheError)
        self.observed_tokens = observed_tokens

    def score(self, entries: Entries) -> Tensor:
        is_latest = entries.positions >= entries.query_positions[0]
        weights = entries.attention.mean(1).masked_fill(is_latest, 0)
        smoothed = F.avg_pool1d(weights, _SMOOTHING_WIDTH, stride=1, padding=_SMOOTHING_WIDTH // 2)
        return smoothed.masked_fill(is_latest, math.inf)


class ExpectedAttention(Compressor):
    """Keeps what later queries should attend to, if they are drawn from a Gaussian that fits the queries so far."""

    across = "heads"
    uses_queries = True
    observed_tokens = 4096

    def score(self, entries: Entries) -> Tensor:
        is_sink = _is_sink(entries)
        if entries.length <= SINKS:
            return is_sink.float()
        queries = entries.queries_before_rope[:, :, entries.query_positions >= SINKS]
        queries = queries @ self._mean_future_rotation(entries) * entries.layer.scale
        mean = queries.mean(2, keepdim=True)
        covariance = (queries - mean).mT @ (queries - mean) / queries.size(2)

        # For a Gaussian q, log E[exp(q . k)] = mean . k + k . covariance . k / 2.
        keys = entries.keys[:, None]
        log_expected = (keys * (mean + keys @ covariance / 2)).sum(-1) + entries.biases[:, None]
        weights = log_expected.masked_fill(is_sink[:, None], -math.inf).softmax(-1).mean(1)
        scores: Tensor = weights.nan_to_num() * entries.values.norm(dim=-1)  # a head may hold only sinks
        return scores.masked_fill(is_sink, math.inf)

    def _mean_future_rotation(self, entries: Entries) -> Tensor:
        """[size, size]: multiplying by it applies RoPE, averaged over the next positions."""
        device = entries.layer.device
        future = torch.arange(entries.length, entries.length + _FUTURE_POSITIONS, device=device)
        identity = torch.eye(entries.layer.key_size, device=device)
        return entries.with_rope(identity[:, None].expand(-1, len(future), -1), future).mean(1)


class KVzip(Compressor):
    """KVzip+: keeps what the model draws on when it repeats the text. That costs about two more prefills.

    An entry's score is the largest weight that it gets, times the norm of its output over that of the query's input.
    """

    across = "layers"
    uses_inputs = True

    def __init__(self, across: str | None = None, refit: bool | None = None, chunk_tokens: int = CHUNK_TOKENS) -> None:
        super().__init__(across, refit)
        check_integer("chunk_tokens", chunk_tokens, error=CacheError)
        self.chunk_tokens = chunk_tokens

    def probes(self, context: ProbeContext) -> Iterable[Probe]:
        return repetitions(context, self.chunk_tokens)

    def score(self, entries: Entries) -> Tensor:
        is_sink = _is_sink(entries)
        scores = torch.zeros_like(entries.biases)
        for head, competing in enumerate(is_sink | in_span(entries)):
            largest = self._largest_weights(entries, head, competing)
            scores[head, competing] = (largest * entries.value_output_norms[head][:, competing]).amax(0)
        return scores.masked_fill(is_sink, math.inf)

    def _largest_weights(self, entries: Entries, head: int, competing: Tensor) -> Tensor:
        """[group, competing entries], from a softmax over just those entries and the repetition itself."""
        count = int(competing.sum())
        tokens = len(entries.query_positions)
        keys = torch.cat([entries.keys[head, competing], entries.probe_keys[head]])
        biases = F.pad(entries.biases[head, competing], (0, tokens))
        input_norms = entries.inputs.norm(dim=-1, keepdim=True)
        columns = torch.arange(-count, tokens, device=keys.device)  # a token of the repetition sees up to its own

        options = entries.layer.attention_options
        largest = keys.new_zeros(entries.queries.size(1), count)
        for start in range(0, tokens, _QUERIES_AT_ONCE):
            stop = min(tokens, start + _QUERIES_AT_ONCE)
            seen = slice(count + stop)
            visible = columns[seen] <= columns[count + start : count + stop, None]
            queries = entries.queries[head, :, start:stop]
            scores = attention_scores(queries, keys[seen], options, visible, biases[seen])
            weights = scores.softmax(-1)
            if options.sinks is not None:
                sinks = options.sinks.detach().view(-1, len(queries), 1, 1)[head]
                weights *= share_beside_sinks(scores.logsumexp(-1, keepdim=True), sinks)
            largest = torch.maximum(largest, (weights[..., :count] / input_norms[start:stop]).amax(1))
        return largest


class BestCompressor(KVzip):
    """KVzip+ with the refit, which also keeps the latest tokens.

    Repeating a text says little about what continuing it needs, and the next tokens attend most to the last few.
    """

    refit = True

    def score(self, entries: Entries) -> Tensor:
        scores = super().score(entries)
        recent = min(_RECENT_TOKENS, int(entries.length * _MAX_RECENT_SHARE))
        is_recent = entries.positions >= entries.length - recent
        return scores.masked_fill(is_recent & ~_is_sink(entries), torch.finfo(scores.dtype).max)
