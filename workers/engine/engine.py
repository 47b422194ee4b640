"""Rank 0's loop: it reads commands, schedules a step, launches it, and retires the oldest."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from shardline.workers.adapters.gate import AdapterGate
from shardline.workers.adapters.loader import AdapterJob
from shardline.workers.distributed.rank_jobs import JobLeader, OnEngine
from shardline.workers.engine.command_queue import CommandQueue
from shardline.workers.engine.step_executor import RankCommand, StepExecutor
from shardline.workers.engine.stopwatch import Stopwatch
from shardline.workers.kv_offload.jobs import start_offload_jobs
from shardline.workers.kv_transfer.transceiver import Transceiver
from shardline.workers.requests import AdapterSettings, EngineStats, Finish, Output, Pull, Request
from shardline.workers.sampling.masks import Grammar
from shardline.workers.scheduler.scheduler import Scheduler
from shardline.workers.step_plan import StepPlan

Result = TypeVar("Result")
GRAMMAR_COMPILERS = 2


class Engine:
    """Drives the scheduler and the executor, which `run` owns. Other threads call the rest, and never block."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: StepExecutor,
        compile_grammar: Callable[[Request], Grammar],
        make_jobs: Callable[[OnEngine], JobLeader],
        max_loaded_adapters: int,
    ) -> None:
        self._jobs = make_jobs(self._unless_failed)
        self._offloads = [part.offload for part in scheduler.slots.cache.parts if part.offload]
        gate = AdapterGate(max_loaded_adapters, self._load_adapter, self._let_in, scheduler.withdraw)
        self._gate = gate if max_loaded_adapters else None
        self._scheduler, self._executor, self._compile_grammar = scheduler, executor, compile_grammar
        self.commands = CommandQueue()
        self._compilers = ThreadPoolExecutor(GRAMMAR_COMPILERS, "grammar")
        self._compiling: dict[int, Future[Grammar]] = {}
        self._finishes: list[Finish | None] = []
        self._failure: str | None = None
        self._stopwatch = Stopwatch()
        self.load = scheduler.load()
        self.leases = scheduler.slots.leases

    def submit(self, requests: Sequence[Request]) -> None:
        now = self._stopwatch.clock()
        self.commands.put(partial(self._add_all, requests, now))

    def cancel(self, request_ids: Iterable[int]) -> None:
        listed = list(request_ids)
        self.commands.put(lambda: self._finishes.extend([*map(self._cancel, listed)]))

    def finish_pull(self, pull: Pull, has_arrived: bool) -> None:
        self.commands.put(partial(self._finish_pull, pull, has_arrived))

    def lend_blocks(self, borrower: str, most: int) -> Future[list[int]]:
        return self.ask_scheduler(lambda scheduler: scheduler.slots.cache.lend(borrower, most))

    def take_back_blocks(self, borrower: str) -> Future[None]:
        def take_back(scheduler: Scheduler) -> None:
            for part in scheduler.slots.cache.parts:
                part.pool.take_back(borrower)

        return self.ask_scheduler(take_back)

    def ask_scheduler(self, question: Callable[[Scheduler], Result]) -> Future[Result]:
        answer: Future[Result] = Future()
        self.commands.put(lambda: answer.set_result(question(self._scheduler)))
        return answer

    def run_on_all_ranks(self, command: RankCommand, own: Transceiver) -> None:
        def run() -> None:
            self._executor.send_command(command)
            command(own)

        self._unless_failed(run)

    def run(self, deliver: Callable[[Output], None], pull: Callable[[list[Pull]], None]) -> None:
        self._deliver = deliver
        is_idle = False
        while not self.commands.is_closed:
            self._executor.wait_to_plan()
            self._read_commands(wait=is_idle)
            plan = self._scheduler.schedule()
            self._stopwatch.note_admissions(self._scheduler.take_started())
            if pulls := self._scheduler.slots.take_pulls():
                pull(pulls)
            for owner, offload in enumerate(self._offloads):
                start_offload_jobs(owner, offload, self._jobs, self._scheduler.finish_load)
            self.load = self._load()
            is_idle = plan is None and not self._executor
            if is_idle:
                self._scheduler.slots.audit()
            if plan is not None:
                self._launch(plan)
            if self._executor.is_full or (plan is None and self._executor):
                self._retire_oldest()
        self._executor.dismiss_followers()
        self._compilers.shutdown(wait=False, cancel_futures=True)
        deliver(Output.of_finishes(*(Finish(request_id, "cancelled") for request_id in self._request_ids())))

    def refuse_all(self, failure: str) -> None:
        """Ends every request with the error once `run` has failed, those still to come too."""
        self._failure = failure
        self._finishes += [Finish(request_id, "error", error=failure) for request_id in self._request_ids()]
        self._compiling.clear()
        self._gate = None
        self._read_commands(wait=False)
        while not self.commands.is_closed:
            self._read_commands(wait=True)

    def _unless_failed(self, job: Callable[[], None]) -> None:
        """Has the loop do a job that needs the other ranks, which a failed engine no longer leads."""
        self.commands.put(lambda: job() if self._failure is None else None)

    def _launch(self, plan: StepPlan) -> None:
        self._executor.forward(plan)
        if not len(plan.masked):
            return self._executor.sample(plan, None)
        # A mask follows from the token before it, so it is made while the forward pass runs. With several stages,
        # a request is scheduled only once that token is in.
        while self._executor.is_single_stage and self._executor:
            self._retire_oldest()
        return self._executor.sample(plan, self._scheduler.masks(plan))

    def _retire_oldest(self) -> None:
        self._publish(self._scheduler.retire(*self._executor.finish_oldest()))

    def _read_commands(self, wait: bool) -> None:
        self.commands.read(wait)
        if self._gate:
            self._gate.retry()
        self._publish_finishes()

    def _publish_finishes(self) -> None:
        while finishes := [finish for finish in self._finishes if finish]:
            self._finishes.clear()
            self._publish(Output.of_finishes(*finishes))  # This may let in requests that end at once.
        self._finishes.clear()

    def _load(self) -> EngineStats:
        load = self._scheduler.load()
        return replace(load, waiting=load.waiting + len(self._gate.waiting)) if self._gate else load

    def _publish(self, output: Output) -> None:
        if self._gate:
            for finish in output.finishes:
                self._gate.remove(finish.request_id)
        self.load = self._load()  # First, so that whoever hears of an ending sees its blocks gone.
        if len(output.token_ids) or output.finishes or output.extras:
            self._deliver(self._stopwatch.with_timings(output))

    def _finish_pull(self, pull: Pull, has_arrived: bool) -> None:
        self._stopwatch.note_transfer(int(self._scheduler.slots.request_ids[pull.slot]))
        self._scheduler.finish_pull(pull, has_arrived)

    def _add_all(self, requests: Sequence[Request], arrived_at: float) -> None:
        for request in requests:
            self._stopwatch.note_arrival(request.id, arrived_at)
            if self._failure is not None:
                self._finishes.append(Finish(request.id, "error", error=self._failure))
            elif self._gate and isinstance(request.adapter, AdapterSettings):
                self._gate.add(request)
            else:
                self._let_in(request)

    def _load_adapter(self, number: int, adapter: AdapterSettings) -> None:
        def finish(errors: list[str | None]) -> None:
            assert self._gate is not None
            error = next(filter(None, errors), "")
            failed = self._gate.finish_load(adapter, has_loaded=not error)
            self._finishes += [Finish(request.id, "error", error=error) for request in failed]

        def start() -> None:
            while self._executor:  # A request that has ended may still have a step in flight that reads the slot.
                self._retire_oldest()
            self._jobs.start(AdapterJob(number, adapter), finish)

        self._unless_failed(start)

    def _let_in(self, request: Request, adapter: int | None = None) -> None:
        if request.sampling.grammar is None:
            self._finishes.append(self._scheduler.add(request, None, adapter))
        else:
            self._compiling[request.id] = compiling = self._compilers.submit(self._compile_grammar, request)
            compiling.add_done_callback(lambda _: self.commands.put(partial(self._add_compiled, request, adapter)))

    def _add_compiled(self, request: Request, adapter: int | None) -> None:
        if compiled := self._compiling.pop(request.id, None):
            error = compiled.exception()
            finish = (
                Finish(request.id, "error", error=str(error))
                if error
                else self._scheduler.add(request, compiled.result(), adapter)
            )
            self._finishes.append(finish)

    def _cancel(self, request_id: int) -> Finish | None:
        if compiling := self._compiling.pop(request_id, None):
            compiling.cancel()
            return Finish(request_id, "cancelled")
        if self._gate and request_id in self._gate.waiting:
            self._gate.remove(request_id)
            return Finish(request_id, "cancelled")
        return None if self._failure else self._scheduler.cancel(request_id)

    def _request_ids(self) -> list[int]:
        return [*self._scheduler.request_ids(), *self._compiling, *(self._gate.waiting if self._gate else ())]
