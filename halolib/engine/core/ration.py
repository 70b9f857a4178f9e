"""Bounds the host's time for a step's draws, so that dear ones delay their own replies alone."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from halolib.batching import Plan, Table, View
from halolib.batching.policy import NO_ROWS
from halolib.batching.table import Ints
from halolib.engine.core import progress

_SHARE = 0.25  # of the strictest period


class Costly(Protocol):
    """What the loop reads of a request's steering."""

    kind: int  # the same for the replies whose draws will cost alike

    @property
    def draw_ms(self) -> float:
        """How long the host is expected to work on its next draw."""


class Ration:
    """Cheap draws go first, and a dear one gains on them with each step that it sits out."""

    def __init__(self, rows: int) -> None:
        self._sat_out = np.zeros(rows)
        self._rows: Ints = NO_ROWS  # those left out of the last plan
        self._request_ids: Ints = NO_ROWS

    def trim(self, plan: Plan, view: View, steering: Mapping[int, Costly]) -> Plan:
        """The plan without the decodes that begin after the budget is spent."""
        rows, table = plan.rows, view.table
        costs_ms = np.array([steering[r].draw_ms if r in steering else 0.0 for r in rows.tolist()])
        costs_ms[(plan.counts > 1) | (table.kv_pages[rows] == 0)] = 0  # a prompt must not wait
        turns = self._sat_out[rows] + 1
        order = np.argsort(costs_ms / turns, kind="stable")
        late = np.empty(len(rows), np.bool_)
        late[order] = np.cumsum(costs_ms[order]) - costs_ms[order] > _budget_ms(view)
        self._sat_out[rows] = turns * late
        self._rows, self._request_ids = rows[late], table.request_id[rows[late]]
        return plan._replace(rows=rows[~late], counts=plan.counts[~late])

    def excuse(
        self, table: Table, answers: progress.Answers, now_ms: float, delays: progress.Delays
    ) -> None:
        """Give the rows that were left out the deadlines that their policy planned for.

        It would otherwise find them overdue, and hold back every other request on their account.
        """
        if len(rows := self._rows):
            columns = rows, self._request_ids, table.known_tokens[rows], np.ones(len(rows), bool)
            progress.project(table, answers, columns, now_ms, delays)
            self._rows = NO_ROWS


def swamped(kind: int, steering: Mapping[int, Costly], answers: progress.Answers) -> bool:
    """Whether the replies of this kind need more than all of the host's time to keep their TBTs.

    Each one more would slow them further, while they hold memory that others need.
    """
    periods_ms = answers.period_ms
    return sum(s.draw_ms / periods_ms.item(r) for r, s in steering.items() if s.kind == kind) > 1


def _budget_ms(view: View) -> float:
    return _SHARE * float(view.setup.period_ms.min())
