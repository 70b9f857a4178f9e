"""Learn how long each service's replies are, from the replies that run.

This is a life table. Reply lengths are cut into bins, and for each bin it counts the replies that
were in it and those that ended there. A running reply is evidence too: it has not ended yet.
"""

from typing import NamedTuple

import numpy as np

from halolib.batching.jit import inner
from halolib.batching.table import Floats, Ints, Table

# Bin b holds the lengths from EDGES[b] to EDGES[b + 1]: three bins for each doubling.
EDGES = np.array([0.0, *(16 * 2 ** (b / 3) for b in range(49)), 1e18])
BINS = len(EDGES) - 1
# With no evidence, lengths are exponential. Their mean is a third of the context, or this if less.
_PRIOR_MEAN_TOKENS = 8192
_PRIOR_REPLIES = 0.25  # the prior counts as this many replies in each bin
_REMEMBERED_REPLIES = 32.0  # in each bin; older evidence fades, so that a change is followed
_LEAST_SURVIVAL = 1e-4  # of one bin, so that no product of them is zero
ROW, REQUEST_ID, SERVICE, OUTPUT_TOKENS, TOKENS_LEFT = range(5)  # the columns of `running`


class LifeTable(NamedTuple):
    exposed: Floats  # [services, BINS] replies that were in the bin; a running one counts in part
    ended: Floats  # [services, BINS]
    running: Ints  # [replies, 5] as they were at the last update
    prior: Floats  # [BINS] the chance that a reply which reaches a bin ends in it

    @classmethod
    def empty(cls, services: int, context: int) -> "LifeTable":
        prior = 1 - np.exp(-np.diff(EDGES) / min(context / 3, _PRIOR_MEAN_TOKENS))
        counts = np.zeros((services, BINS)), np.zeros((services, BINS))
        return cls(*counts, np.empty((0, 5), np.int64), prior)

    def with_services(self, services: int) -> "LifeTable":
        """A copy, with no evidence yet for any new service."""
        exposed, ended = np.zeros((services, BINS)), np.zeros((services, BINS))
        exposed[: len(self.ended)], ended[: len(self.ended)] = self.exposed, self.ended
        return LifeTable(exposed, ended, self.running, self.prior)


@inner
def learn(life: LifeTable, table: Table, steps: int) -> None:
    """Count what has become of `life.running` in the last `steps` steps. Updates it in place."""
    for i in range(len(life.running)):
        row, service = life.running[i, ROW], life.running[i, SERVICE]
        before = life.running[i, OUTPUT_TOKENS]
        if row < len(table.service) and table.request_id[row] == life.running[i, REQUEST_ID]:
            _expose(life, service, before, table.known_tokens[row] - table.prompt_tokens[row])
        elif life.running[i, TOKENS_LEFT] > steps:  # One cut off by its limit tells no length.
            last = bin_of(before + 1)
            _expose(life, service, before, EDGES[last + 1])
            life.ended[service, last] += 1
    for service in range(len(life.ended)):
        for b in range(BINS):
            kept = _REMEMBERED_REPLIES / max(life.exposed[service, b], _REMEMBERED_REPLIES)
            life.exposed[service, b] *= kept
            life.ended[service, b] *= kept


@inner
def note_running(table: Table, started: Ints, running: Ints) -> None:
    for i, row in enumerate(started):
        known = table.known_tokens[row]
        running[i, ROW], running[i, REQUEST_ID] = row, table.request_id[row]
        running[i, SERVICE] = table.service[row]
        running[i, OUTPUT_TOKENS] = max(known - table.prompt_tokens[row], 0)
        running[i, TOKENS_LEFT] = table.limit_tokens[row] - known


@inner
def fill_survival(life: LifeTable, survival: Floats, longest: Floats) -> None:
    """Write the share of each service's replies that pass each edge, and the last edge passed."""
    for service in range(len(survival)):
        survival[service, 0] = 1.0
        for b in range(BINS):
            longest[service] = EDGES[b] if life.exposed[service, b] else longest[service]
            ended = life.ended[service, b] + _PRIOR_REPLIES * life.prior[b]
            passing = 1 - ended / (life.exposed[service, b] + _PRIOR_REPLIES)
            survival[service, b + 1] = survival[service, b] * max(passing, _LEAST_SURVIVAL)


@inner
def longer_than(survival: Floats, service: int, b: int, tokens: float) -> float:
    """The share of a service's replies that are longer than `tokens`, which lies in bin `b`."""
    part = (tokens - EDGES[b]) / (EDGES[b + 1] - EDGES[b])
    return survival[service, b] + part * (survival[service, b + 1] - survival[service, b])


@inner
def ending_chance(survival: Floats, service: int, tokens: int) -> float:
    """The chance that a reply of this length ends with its next token."""
    b = bin_of(tokens)
    ending = (survival[service, b] - survival[service, b + 1]) / (EDGES[b + 1] - EDGES[b])
    return ending / longer_than(survival, service, b, tokens)


@inner
def bin_of(tokens: float) -> int:
    b = 0
    while EDGES[b + 1] <= tokens:
        b += 1
    return b


@inner
def _expose(life: LifeTable, service: int, start: float, end: float) -> None:
    b = bin_of(start)
    while b < BINS and EDGES[b] < end:
        low, high = EDGES[b], EDGES[b + 1]
        life.exposed[service, b] += max(min(end, high) - max(start, low), 0.0) / (high - low)
        b += 1
