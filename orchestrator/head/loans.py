"""Arranging loans: a client that calls one at a time may skip the head's two hops."""

from __future__ import annotations

import itertools

import attrs
import trio

from orchestrator.scheduler.loans import Lend, LoanAbandoned, LoanUsed, LoanWanted
from orchestrator.scheduler.state import Execution
from orchestrator.workers import direct
from orchestrator.workers.wire import messages as m
from orchestrator.workers.wire.frames import pack

from .hub import Hub
from .nodes import Nodes
from .runners import Runners
from .sessions import Session, Sessions, asker

LENT_WITHIN_S = 0.1


@attrs.define
class _Loan:
    session: int
    execution: Execution | None = None
    lent: direct.Lent | None = None
    answered: trio.Event = attrs.Factory(trio.Event)

    @property
    def is_open(self) -> bool:
        return self.execution is not None and self.execution in self.execution.instance.executions


class Loans:
    def __init__(self, hub: Hub, nodes: Nodes, runners: Runners, sessions: Sessions) -> None:
        self._hub = hub
        self._nodes = nodes
        self._runners = runners
        self._requests = itertools.count()
        self._loans: dict[int, _Loan] = {}
        hub.commands[direct.Borrow] = self._borrow
        hub.commands[direct.CheckLoan] = self._check
        hub.effects[Lend] = self._lend
        runners.on_lent = self._on_lent
        runners.on_report.append(self._on_report)
        sessions.on_closed.append(self._on_closed)

    async def _borrow(self, command: direct.Borrow) -> bytes | None:
        session = asker.get()
        target = session.routes.get(command.route)
        if not target or self._runners.tracing:
            return None
        self._loans = {request: loan for request, loan in self._loans.items() if loan.is_open}
        request, loan = next(self._requests), _Loan(session.id)
        self._loans[request] = loan
        near = frozenset(name for name, a in self._nodes.agents.items() if a.host == command.host)
        self._hub.happen(LoanWanted(request, target, command.priority, near))
        with trio.move_on_after(LENT_WITHIN_S if loan.is_open else 0):
            await loan.answered.wait()
        return None if loan.lent is None else pack(loan.lent)

    async def _check(self, command: direct.CheckLoan) -> bool:
        if command.abandon:
            self._hub.happen(LoanAbandoned(command.execution, insist=True))
        return any(loan.is_open for loan in self._find(command.execution))

    def _find(self, execution: int) -> list[_Loan]:
        loans = self._loans.values()
        return [loan for loan in loans if loan.execution and loan.execution.id == execution]

    def _lend(self, effect: Lend) -> None:
        self._loans[effect.request].execution = execution = effect.execution
        self._runners.post(execution.instance.id, direct.RunLoan(execution.id))

    def _on_lent(self, lent: direct.Lent) -> None:
        for loan in self._find(lent.execution):
            loan.lent = lent
            loan.answered.set()

    def _on_report(self, execution: Execution, report: m.Report) -> None:
        if not execution.rows and report.timings:
            failed = len(report.failed_rows)
            busy_s = sum(timing[-1] - timing[1] for timing in report.timings)
            used = LoanUsed(execution.instance.id, len(report.timings) - failed, failed, busy_s)
            self._hub.apply(used)

    def _on_closed(self, session: Session) -> None:
        for loan in self._loans.values():
            if loan.session == session.id and loan.execution is not None and loan.is_open:
                self._hub.happen(LoanAbandoned(loan.execution.id))
