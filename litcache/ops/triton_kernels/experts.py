"""The kernels around a mixture's products: choosing experts, grouping the choices by expert, and mixing the results.

Choice i is the (i % TOP_K)-th of token i // TOP_K. A row of a table of groups has an expert, how many choices it has,
and then those.
"""

import triton
import triton.language as tl

EXPERT, MEMBER_COUNT, MEMBERS = map(tl.constexpr, range(3))


@triton.jit
def _best(merits, experts, is_candidate, LAST: tl.constexpr):
    """The first of the candidates with the highest merit, for each group."""
    highest = tl.max(tl.where(is_candidate, merits, -float("inf")), 1)
    return highest, tl.min(tl.where(is_candidate & (merits == highest[:, None]), experts, LAST), 1)


@triton.jit
def route(
    chosen, shares, scores, scores_stride, selection_bias, expert_scales, eps, scale,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr, MEMBERS_BLOCK: tl.constexpr, TOP_K_BLOCK: tl.constexpr,
    SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
):  # fmt: skip
    """Chooses one token's experts, as `Routing` says. Whatever the scores are, even NaN, it names real experts."""
    token = tl.program_id(0)
    LAST: tl.constexpr = GROUPS * MEMBERS - 1
    groups = tl.arange(0, GROUPS_BLOCK)
    members = tl.arange(0, MEMBERS_BLOCK)
    experts = groups[:, None] * MEMBERS + members[None, :]
    is_free = (groups < GROUPS)[:, None] & (members < MEMBERS)[None, :]
    logits = tl.load(scores + token * scores_stride + experts, mask=is_free, other=0.0).to(tl.float32)
    if SIGMOID:
        odds = tl.sigmoid(logits)
    else:
        logits = tl.where(is_free, logits, -float("inf"))
        odds = tl.exp(logits - tl.max(logits))
        odds /= tl.sum(odds)
    merits = odds
    if selection_bias is not None:
        merits += tl.load(selection_bias + experts, mask=is_free, other=0.0).to(tl.float32)
    merits = tl.where(merits == merits, merits, -float("inf"))

    if TOP_GROUPS < GROUPS:
        highest, first = _best(merits, experts, is_free, LAST)
        second, _ = _best(merits, experts, is_free & (experts != first[:, None]), LAST)
        worth = highest + second
        is_tied = (worth[None, :] == worth[:, None]) & (groups[None, :] < groups[:, None])
        ahead = tl.sum(((worth[None, :] > worth[:, None]) | is_tied).to(tl.int32), 1)
        merits = tl.where((ahead < TOP_GROUPS)[:, None], merits, -float("inf"))

    ranks = tl.arange(0, TOP_K_BLOCK)
    own_chosen = tl.zeros([TOP_K_BLOCK], tl.int32)
    own_shares = tl.zeros([TOP_K_BLOCK], tl.float32)
    for rank in range(TOP_K):
        peaks, firsts = _best(merits, experts, is_free, LAST)
        expert = tl.min(tl.where(peaks == tl.max(peaks), firsts, LAST))
        is_taken = is_free & (experts == expert)
        own_chosen = tl.where(ranks == rank, expert, own_chosen)
        own_shares = tl.where(ranks == rank, tl.sum(tl.where(is_taken, odds, 0.0)), own_shares)
        is_free &= ~is_taken

    if RENORMALIZE:
        own_shares /= tl.sum(own_shares) + eps
    own_shares *= scale
    if expert_scales is not None:
        own_shares *= tl.load(expert_scales + own_chosen).to(tl.float32)
    tl.store(chosen + token * TOP_K + ranks, own_chosen, mask=ranks < TOP_K)
    tl.store(shares + token * TOP_K + ranks, own_shares, mask=ranks < TOP_K)


@triton.jit(do_not_specialize=["groups_stride", "choices"])
def group_choices(groups, groups_stride, chosen, choices, BY_CHOICE: tl.constexpr, AT_ONCE: tl.constexpr):
    """Fills one row of the table of groups: that of an expert, or BY_CHOICE, of the expert that a choice names.

    The latter makes fewer rows for few tokens. An expert's choices then all go to the row of the first.
    """
    index = tl.program_id(0)
    expert = tl.load(chosen + index) if BY_CHOICE else index
    group = groups + index * groups_stride
    count = 0
    earlier = 0
    for first in range(0, choices, AT_ONCE):
        indices = first + tl.arange(0, AT_ONCE)
        is_own = (tl.load(chosen + indices, mask=indices < choices, other=-1) == expert).to(tl.int32)
        tl.store(group + MEMBERS + count + tl.cumsum(is_own, 0) - 1, indices, mask=is_own != 0)
        count += tl.sum(is_own)
        earlier += tl.sum(tl.where(indices < index, is_own, 0))
    if BY_CHOICE:
        count = tl.where(earlier > 0, 0, count)
    tl.store(group + EXPERT, expert)
    tl.store(group + MEMBER_COUNT, count)


@triton.jit
def mix_experts(out, results, shares, width, TOP_K: tl.constexpr, COLUMNS: tl.constexpr):
    """Adds up some columns of one token's results, each times its share."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    y = tl.zeros([COLUMNS], tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        result = tl.load(results + choice * width + columns, mask=inside, other=0.0).to(tl.float32)
        y += result * tl.load(shares + choice)
    tl.store(out + token * width + columns, y.to(out.dtype.element_ty), mask=inside)
