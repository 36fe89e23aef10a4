"""An ensemble: runs each step as an ordinary request to its model."""

import asyncio
import collections
import contextlib
import functools
from collections.abc import Iterable
from time import monotonic_ns

from despina.base.errors import Cancelled, Error, InvalidArgument, NotFound, Unavailable, error_for
from despina.base.gateway import cancel, pause
from despina.base.records import Request, Response
from despina.base.tensors import on_host
from despina.engine.execution.lookahead import Lookahead, was_lost, worker_of
from despina.engine.execution.model_version import Health, ModelLookup, ModelVersion, Readiness, VersionDescription
from despina.scheduling.ensemble import EnsemblePlan, Firing, Flow, Precedence, Sequencing, Tensors
from despina.scheduling.wiring import Step, Wiring

_PLANS = 256

# Open requests to one step at which the streams that feed it are paused, if the config sets no limit.
_BACKLOG = 64


class Ensemble(ModelVersion):
    """A model that is a graph of steps. It owns one `_Run` for each of its requests, and has no instances."""

    takes_device_tensors = True

    def __init__(self, description: VersionDescription, wiring: Wiring, models: ModelLookup) -> None:
        super().__init__(description)
        self.wiring = wiring
        self.models = models
        self.callees = {(step.model, step.version) for step in wiring.steps}
        self.limit: int = self.config["ensemble_scheduling"].get("max_inflight_requests", 0)
        self.may_look_ahead = not (self.limit or self.decoupled or any(step.decoupled for step in wiring.steps))
        self.in_flight: collections.Counter[Step] = collections.Counter()
        self.held: dict[Step, collections.OrderedDict[object, tuple[_Run, Firing]]] = {
            step: collections.OrderedDict() for step in wiring.steps
        }
        """For each step, the firings that wait for `limit`, in order. A run withdraws its own by their keys."""
        self.runs: dict[Request, _Run] = {}
        self.precedence: Precedence[_Run] = Precedence()
        self._plan_for = functools.lru_cache(_PLANS)(functools.partial(EnsemblePlan, wiring))
        self._call_soon = asyncio.get_running_loop().call_soon

    def enqueue(self, request: Request) -> None:
        plan = self._plan_for(request.outputs)
        try:
            members = {step: self.member(step, request) for step in plan.outputs}
        except Error as error:
            raise Unavailable(f"in ensemble '{self.name}', {error.message}") from None
        run = self.runs[request] = _Run(self, request, plan, members)
        if request.sequence_id:
            run.line_up()
        self._call_soon(run.advance)

    def member(self, step: Step, request: Request) -> ModelVersion:
        probe = Request(step.model, step.version, {})
        if request.sequence_id:
            probe.sequence_id, probe.sequence_start = request.sequence_id, request.sequence_start
        return self.models.route(probe)

    def outputs_still_fit(self) -> bool:
        """Whether its steps, as they are loaded now, give the types and shapes that it declares.

        Any other misfit fails a request at the step that has it. This one would reach the client as a success.
        """
        for entry in self.config["output"]:
            if (step := self.wiring.producer(entry["name"])) is not None:
                with contextlib.suppress(NotFound, Unavailable):
                    if not self.wiring.output_fits(entry, step, self.models.find(step.model, step.version).config):
                        return False
        return True

    def requests(self) -> Iterable[Request]:
        return self.runs

    def steps_of(self, request: Request) -> Iterable[Request]:
        return list(self.runs[request].steps) if request in self.runs else ()

    def cancel(self, request: Request) -> None:
        if request in self.runs:
            self.runs[request].abort(
                Cancelled(f"in ensemble '{self.name}', the request was cancelled"), everything=True
            )

    def resume(self, request: Request) -> None:
        if request in self.runs:
            self.runs[request].apply_backpressure()

    async def health(self) -> Health:
        for step in self.wiring.steps:
            try:
                state, reason = await self.models.find(step.model, step.version).health()
            except Error as error:
                state, reason = Readiness.UNAVAILABLE, error.message
            if state is not Readiness.READY:
                return Health(state, f"{step}: {reason}")
        return Health(Readiness.READY)

    async def close(self, timeout: float) -> None:
        for run in list(self.runs.values()):
            run.abort(Unavailable(f"ensemble '{self.name}' was closed before it could answer"), everything=True)


class _Run:
    """One request's steps. It holds a lease on each member, so that a reload cannot change them half-way."""

    _places: frozenset[Step] = frozenset()
    """The steps for which it is in line behind the earlier requests of its sequence."""
    _parked: tuple[Firing, ...] = ()
    _held: dict[object, Step] | None = None
    """Its keys in the ensemble's `held`."""
    _lookahead: Lookahead | None = None

    def __init__(
        self, ensemble: Ensemble, request: Request, plan: EnsemblePlan, members: dict[Step, ModelVersion]
    ) -> None:
        self._ensemble = ensemble
        self._request = request
        self._plan = plan
        self._members = members
        self._flow = Flow(plan, request.inputs, (request.sequence_id, request.sequence_start, request.sequence_end))
        self.steps: dict[Request, Step] = {}
        self._unfinished = dict.fromkeys(members, 0)
        self._error: Error | None = None
        self._result: Response | None = None
        self._ended = False
        for member in members.values():
            member.leases += 1

    def line_up(self) -> None:
        """Queue behind the earlier requests of its sequence, at each step.

        A step with several instances can answer out of turn, and a later step that has state needs them in order.
        """
        self._places = frozenset(self._plan.once)
        for step in self._places:
            self._ensemble.precedence.enter((self._request.sequence_id, step), self)

    def _take_turn(self, firing: Firing) -> bool:
        if self._ensemble.precedence.first((self._request.sequence_id, firing.step)) is not self:
            self._parked += (firing,)
            return False
        self._leave_line(firing.step)
        return True

    def _leave_line(self, step: Step) -> None:
        self._places -= {step}
        if (following := self._ensemble.precedence.leave((self._request.sequence_id, step), self)) is not None:
            asyncio.get_running_loop().call_soon(following._wake)

    def _wake(self) -> None:
        self._flow.firings += self._parked
        self._parked = ()
        self.advance()

    def advance(self) -> None:
        ensemble, flow = self._ensemble, self._flow
        firings, flow.firings = flow.firings, []
        for firing in firings:
            if self._error is not None:
                break
            if firing.step in self._places and not self._take_turn(firing):
                continue
            self._unfinished[firing.step] += 1
            if ensemble.limit and ensemble.in_flight[firing.step] >= ensemble.limit:
                self._hold(firing)
            else:
                self._launch(firing)
        results, flow.results = flow.results, []
        if self._error is not None:
            results.clear()
        for outputs, sequencing in results:
            response = self._response(outputs, sequencing)
            if ensemble.decoupled:
                ensemble.respond(self._request, response, monotonic_ns())
            else:
                self._result = response
        if ensemble.decoupled:
            self.apply_backpressure()
        if self._lookahead is not None:
            self._lookahead.advance()
        if not self._ended and not any(self._unfinished.values()) and not self._parked:
            self._end()

    def _hold(self, firing: Firing) -> None:
        key, self._held = object(), self._held or {}
        self._held[key] = firing.step
        self._ensemble.held[firing.step][key] = self, firing

    def _launch(self, firing: Firing) -> None:
        step = firing.step
        if self._lookahead is not None and (early := self._lookahead.adopt(step)) is not None:
            request = early.request
            early.deliver_to(functools.partial(self._answered, request, firing, early=True))
        else:
            request = self._make_request(step, firing.inputs)
            request.sequence_id, request.sequence_start, request.sequence_end = firing.sequencing
            if request.keep_on_device:
                self._look_ahead(step, request)
            try:
                member = self._holder(step, request) if request.sequence_id else self._members[step]
                member.submit(request, functools.partial(self._answered, request, firing))
            except Error as error:
                self._unfinished[step] -= 1
                self._failed(step, error)
                return
        self.steps[request] = step
        self._ensemble.in_flight[step] += 1

    def _make_request(self, step: Step, inputs: Tensors) -> Request:
        parent = self._request
        request = Request(step.model, step.version, inputs)
        request.outputs = self._plan.outputs[step]
        request.id, request.parameters, request.trace = parent.id, parent.parameters, parent.trace
        request.priority, request.timeout_us = parent.priority, parent.timeout_us
        request.inner = True
        # Outputs stay on the GPU only if something takes them there. Else the step copies its batch to the host once.
        keep = parent.keep_on_device
        for later in self._plan.following[step]:
            keep = keep or self._members[later].takes_device_tensors
        request.keep_on_device = keep
        request.streaming = step.decoupled
        return request

    def _look_ahead(self, step: Step, request: Request) -> None:
        if self._lookahead is None:
            if not self._ensemble.may_look_ahead or self._request.sequence_id or not worker_of(self._members[step]):
                return
            self._lookahead = Lookahead(self._plan, self._flow, self._members, self._make_request)
        self._lookahead.watch(step, request)

    def _holder(self, step: Step, request: Request) -> ModelVersion:
        """The version that holds the request's sequence. After a reload, this run may have chosen another."""
        member = self._members[step]
        if request.sequence_start or member.holds_sequence(request.sequence_id):
            return member
        with contextlib.suppress(Error):
            if (other := self._ensemble.models.route(request)).holds_sequence(request.sequence_id):
                return other
        return member

    def _answered(self, request: Request, firing: Firing, response: Response, *, early: bool = False) -> None:
        step, ensemble = firing.step, self._ensemble
        if response.final:
            del self.steps[request]
            self._unfinished[step] -= 1
            ensemble.in_flight[step] -= 1
        if request.call_failed:
            self._request.call_failed = True
        if self._lookahead is not None:
            self._lookahead.answered(step, response)
        if early and was_lost(response):
            self._flow.firings.append(firing)
        elif response.error is not None:
            self._failed(step, response.error)
        elif self._error is None and not (step.decoupled and response.final and not response.outputs):
            self._flow.deliver(firing, response.outputs, response.parameters)
        # Those who have waited for this place get it before any step that has only now fired.
        while ensemble.held[step] and ensemble.in_flight[step] < ensemble.limit:
            key, (run, waiting) = ensemble.held[step].popitem(last=False)
            assert run._held is not None
            del run._held[key]
            run._launch(waiting)
            if run is not self:
                run.advance()
        self.advance()

    def _failed(self, step: Step, error: Error) -> None:
        if self._error is not None:
            return  # A step that `abort` cancels may fail at once, and aborting again would recurse for each step.
        message = f"in ensemble '{self._ensemble.name}', {error.message.rstrip()} [{step}]"
        self.abort(error_for(error.code, message), everything=False)

    def abort(self, error: Error, *, everything: bool) -> None:
        """Start no more steps. Cancelling a step would end its sequence, so a mere failure lets those finish."""
        self._error, self._parked = self._error or error, ()
        if self._lookahead is not None:
            self._lookahead.stop()
        while self._held:
            key, step = self._held.popitem()
            del self._ensemble.held[step][key]
            self._unfinished[step] -= 1
        for request in list(self.steps):
            pause(request, False)
            if everything or request.streaming or not request.sequence_id:
                cancel(request)
        if everything:
            self.advance()

    def apply_backpressure(self) -> None:
        """Pause each stream while the caller, or a step that it feeds, is behind."""
        limit = self._ensemble.limit or _BACKLOG
        if self._error is not None:
            return
        for request, step in list(self.steps.items()):
            if step.decoupled:
                # A later step of the same model may be waiting for the very instance that streams.
                behind = any(
                    self._unfinished[later] >= limit and self._members[later] is not self._members[step]
                    for later in self._plan.downstream[step]
                )
                pause(request, behind or self._request.paused)

    def _response(self, outputs: Tensors, sequencing: Sequencing) -> Response:
        if not self._request.keep_on_device:
            outputs = {name: on_host(tensor) for name, tensor in outputs.items()}
        parameters = {"sequence_id": sequencing[0], "sequence_start": sequencing[1], "sequence_end": sequencing[2]}
        return Response(outputs, parameters, final=not self._ensemble.decoupled)

    def _end(self) -> None:
        self._ended = True
        ensemble, request, now = self._ensemble, self._request, monotonic_ns()
        del ensemble.runs[request]
        if self._lookahead is not None:
            self._lookahead.stop()
            self._lookahead = None  # It refers to this run.
        for step in self._places:
            self._leave_line(step)
        for member in self._members.values():
            member.leases -= 1
            if member.activity.waiters:
                member.activity.notify()
        if self._error is None and self._result is None and not ensemble.decoupled:
            self._error = InvalidArgument(
                f"in ensemble '{ensemble.name}', unexpected deadlock: no step made its outputs"
            )
        if self._error is None:
            ensemble.count_execution((request,), (None,), request.arrived, (0, now - request.arrived, 0))
        ensemble.respond(request, Response(error=self._error) if self._error else self._result or Response(), now)
