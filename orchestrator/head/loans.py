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
    counted: bool = False
    answered: trio.Event = attrs.Factory(trio.Event)

    @property
    def is_open(self) -> bool:
        return self.execution is not None and not self.execution.settled


class Loans:
    def __init__(self, hub: Hub, nodes: Nodes, runners: Runners, sessions: Sessions) -> None:
        self._hub = hub
        self._nodes = nodes
        self._runners = runners
        self._sessions = sessions
        self._requests = itertools.count()
        self._loans: dict[int, _Loan] = {}
        hub.commands[direct.Borrow] = self._borrow
        hub.commands[direct.CheckLoan] = self._check
        hub.commands[direct.EndLoan] = self._end
        hub.effects[Lend] = self._lend
        runners.on_lent = self._on_lent
        runners.on_report.append(self._on_report)
        sessions.on_closed.append(self._on_closed)

    async def _borrow(self, command: direct.Borrow) -> bytes | None:
        session = asker.get()
        target = session.routes.get(command.route)
        if not target or self._runners.tracing:
            return None
        self._forget(session)
        request, loan = next(self._requests), _Loan(session.id)
        self._loans[request] = loan
        near = frozenset(name for name, a in self._nodes.agents.items() if a.host == command.host)
        self._hub.happen(LoanWanted(request, target, command.priority, near))
        with trio.move_on_after(LENT_WITHIN_S if loan.is_open else 0):
            await loan.answered.wait()
        return None if loan.lent is None else pack(loan.lent)

    async def _check(self, command: direct.CheckLoan) -> bool:
        return any(loan.is_open for loan in self._find(command.execution))

    async def _end(self, command: direct.EndLoan) -> None:
        for loan in self._find(command.execution):
            if loan.session == asker.get().id and loan.execution is not None:
                self._count(loan, command.succeeded, command.failed)
                if command.abandon:
                    self._hub.happen(LoanAbandoned(loan.execution))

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
        if not execution.rows:
            failed = len(report.failed_rows)
            busy_s = sum(timing[-1] - timing[1] for timing in report.timings)
            for loan in self._find(execution.id):
                self._count(loan, len(report.timings) - failed, failed, busy_s)

    def _count(self, loan: _Loan, succeeded: int, failed: int, busy_s: float = 0.0) -> None:
        """Either end of a loan may die, so both count its calls, and the first is believed."""
        assert loan.execution is not None
        if loan.counted:
            succeeded = failed = 0
        loan.counted = True
        self._hub.apply(LoanUsed(loan.execution.instance.stage, succeeded, failed, busy_s))

    def _on_closed(self, session: Session) -> None:
        for loan in self._loans.values():
            if loan.session == session.id and loan.execution is not None and loan.is_open:
                self._hub.happen(LoanAbandoned(loan.execution))
        self._forget(session)

    def _forget(self, asking: Session) -> None:
        """Drop the loans that have ended, but for those whose borrowers may yet send a count."""
        awaited = self._sessions.open.keys() - {asking.id}
        self._loans = {
            request: loan
            for request, loan in self._loans.items()
            if loan.is_open or (loan.lent and not loan.counted and loan.session in awaited)
        }
