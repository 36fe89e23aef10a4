"""Starts an ensemble's steps while a GPU still computes their inputs, so that events order them and not the host.

A worker announces a step's outputs as soon as its kernels are queued (`ipc/previews.py`). A later step in that worker
is then submitted at once, and its stream waits for the producer's event.

That is only ever a head start. The ensemble's `Flow` still moves on real responses alone, and adopts an early request
when it would have made it. So a step that faults fails the ensemble as it always does, nothing that was computed from
its outputs reaches anyone, and each step keeps its own statistics, hang detection and retries.
"""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping

from despina.base.errors import Error
from despina.base.gateway import cancel
from despina.base.records import Callback, Request, Response
from despina.engine.execution.backend_model import BackendModel
from despina.engine.execution.model_version import ModelVersion
from despina.ipc.previews import LOST, Preview, PreviewedOutputs
from despina.scheduling.ensemble import EnsemblePlan, Flow, Tensors
from despina.scheduling.wiring import Step

_keys = itertools.count(1)


def worker_of(model: ModelVersion) -> int | None:
    """The process in which the model can give and take previews, if there is one."""
    return model.pipeline_worker() if isinstance(model, BackendModel) else None


def was_lost(response: Response) -> bool:
    """Whether an early request was refused because its inputs were in another process. It has not run."""
    return response.error is not None and response.error.message == LOST


class EarlyStep:
    """A request that was submitted before its step fired. It keeps its response until the ensemble wants that."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._response: Response | None = None
        self._callback: Callback | None = None

    def answered(self, response: Response) -> None:
        if self._callback is None:
            self._response = response
        else:
            self._callback(response)

    def deliver_to(self, callback: Callback) -> None:
        """As with `submit`, the callback is not called before this returns."""
        if self._response is None:
            self._callback = callback
        else:
            asyncio.get_running_loop().call_soon(callback, self._response)


class Lookahead:
    """Owns the previews and the early steps of one request to an ensemble, in which each step fires once."""

    def __init__(
        self,
        plan: EnsemblePlan,
        flow: Flow,
        members: Mapping[Step, ModelVersion],
        make_request: Callable[[Step, Tensors], Request],
    ) -> None:
        self._plan = plan
        self._flow = flow
        self._members = members
        self._make_request = make_request
        self._previewed: set[Step] = set()
        self._held: dict[Step, PreviewedOutputs] = {}
        """Those that their worker still keeps."""
        self._coming: dict[str, Preview] = {}
        """Their tensors, by the ensemble's names."""
        self._submitted: dict[Step, Request] = {}
        self._unadopted: dict[Step, EarlyStep] = {}
        self._stopped = False

    def watch(self, step: Step, request: Request) -> None:
        """Before a step's request is submitted: ask for a preview, if a later step could use it."""
        if self._stopped or (worker := worker_of(self._members[step])) is None:
            return
        if any(worker_of(self._members[later]) == worker for later in self._plan.following[step]):
            request.preview_key = next(_keys)
            request.on_preview = functools.partial(self._on_preview, step)

    def adopt(self, step: Step) -> EarlyStep | None:
        """The step has fired. Returns its request, if that is under way already."""
        if (early := self._unadopted.pop(step, None)) is not None:
            self._members[step].statistics.early_steps += 1
        return early

    def answered(self, step: Step, response: Response) -> None:
        """A step's request has ended, whether it was early or not."""
        if was_lost(response):
            self.stop()
        elif step in self._held and response.error is None:
            self._held[step].finished = response.outputs
        for earlier, outputs in list(self._held.items()):
            if outputs.finished is not None and not self._may_be_read(earlier):
                # A reader that is still in its queue will be sent the finished tensors.
                self._forget(earlier).release()

    def advance(self) -> None:
        """Submit each step whose inputs have all either come or been announced in its worker."""
        for earlier in list(self._held):
            for step in self._plan.following[earlier]:
                if step not in self._submitted and (inputs := self._flow.foresee(step, self._coming)) is not None:
                    self._submit(step, inputs)

    def stop(self) -> None:
        """Discard the early requests that have not been adopted. Their steps run when they fire."""
        self._stopped = True
        held, unadopted = self._held, self._unadopted
        self._held, self._unadopted, self._coming, self._submitted = {}, {}, {}, {}
        for early in unadopted.values():
            cancel(early.request)
        for outputs in held.values():
            outputs.release()

    def _on_preview(self, step: Step, outputs: PreviewedOutputs) -> None:
        if step in self._previewed:
            # It is being repeated in a new worker, and might not give the values that later steps have read.
            self.stop()
        if self._stopped:
            outputs.release()
            return
        self._previewed.add(step)
        self._held[step] = outputs
        self._coming.update({step.outputs[name]: preview for name, preview in outputs.previews().items()})
        self.advance()

    def _submit(self, step: Step, inputs: Tensors) -> None:
        member = self._members[step]
        workers = {each.source.worker for each in inputs.values() if isinstance(each, Preview) and each.source}
        if workers != {worker_of(member)}:
            return
        request = self._submitted[step] = self._make_request(step, inputs)
        self.watch(step, request)
        early = EarlyStep(request)
        # A refusal, such as for a full queue, counts only if it is repeated when the step fires.
        with contextlib.suppress(Error):
            member.submit(request, functools.partial(self._on_early_response, step, early))
            self._unadopted[step] = early

    def _on_early_response(self, step: Step, early: EarlyStep, response: Response) -> None:
        self.answered(step, response)
        early.answered(response)

    def _may_be_read(self, step: Step) -> bool:
        """Whether a worker has an unanswered request that may refer to the step's preview."""
        readers = [self._submitted[later] for later in self._plan.following[step] if later in self._submitted]
        return any(reader.instance is not None and reader.owner is not None for reader in readers)

    def _forget(self, step: Step) -> PreviewedOutputs:
        for name in self._plan.outputs[step]:
            self._coming.pop(step.outputs[name], None)
        return self._held.pop(step)
