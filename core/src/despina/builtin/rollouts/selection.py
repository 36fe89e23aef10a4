"""Chooses a model's versions by its rollout: the one in `rollout.json`, or one that only this server holds."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from despina.builtin.rollouts.canary import Canary, check_canary
from despina.builtin.rollouts.rollout import Rollout, read_rollout
from despina.plugins.engine import ModelVersion, VersionQuestion, VersionSelection
from despina.plugins.errors import Error, NotFound, Unsupported, error_for
from despina.plugins.repository import ROLLOUT, versions_by_policy, wanted_versions

log = logging.getLogger("despina")


class Change(NamedTuple):
    """What a control call asks of a load."""

    apply: Callable[[Rollout | None], Rollout | None]
    persist: bool
    """Whether to keep the result in the repository."""


def select(question: VersionQuestion) -> "RolloutSelection | None":
    """None for a model that has no rollout, and had none."""
    source, current = question.source, question.current
    stored = rollout = None if source.bare_file else read_rollout(source.folder / ROLLOUT)
    had_rollout = isinstance(current, RolloutSelection) and (current.rollout or current.stored) is not None
    # A rollout that was not written holds until the repository's own changes.
    if isinstance(current, RolloutSelection) and current.stored == stored:
        rollout = current.rollout
    if isinstance(question.change, Change):
        rollout = question.change.apply(rollout)
        if rollout is not None:
            _check_exists(question, rollout)
        return RolloutSelection(question, rollout, stored, persist=question.change.persist)
    return RolloutSelection(question, rollout, stored, persist=False) if stored or had_rollout else None


class RolloutSelection(VersionSelection):
    """Owns one model's rollout and its canary, from one load to the next."""

    def __init__(
        self, question: VersionQuestion, rollout: Rollout | None, stored: Rollout | None, *, persist: bool
    ) -> None:
        self.rollout = rollout
        """What is to be in effect. With None, `version_policy` decides."""
        self.stored = stored
        """What the repository holds."""
        self.canary: Canary | None = None
        self._persist = persist
        self._model = question.stored
        self._uploaded = question.uploaded
        if rollout is None:
            versions = versions_by_policy(question.source, question.config, question.available)
            super().__init__(versions, live=max(versions))
        elif rollout.live not in question.available:
            folder, held = question.source.folder, ", ".join(map(str, question.available))
            raise NotFound(f"the rollout makes version {rollout.live} live, and {folder} has only {held}")
        else:
            super().__init__(
                rolled_out(question.config.get("version_policy"), question.available, rollout), rollout.live
            )
            self.on_trial = rollout.staged
            # A replica that starts during a rollout must serve, whatever is wrong with the staged version.
            self.trial_may_fail = not question.serving and rollout == stored

    def verify(self, versions: Mapping[int, ModelVersion]) -> None:
        if self.rollout is not None and self.rollout.staged is not None and self.rollout.staged in versions:
            check_canary(self.rollout, versions[self.live], versions[self.rollout.staged])

    def save(self) -> None:
        if self._persist and self.rollout != self.stored:
            try:
                if self._uploaded:
                    raise Unsupported(f"an uploaded model has no folder in the repository to keep {ROLLOUT} in")
                self._model.write(ROLLOUT, None if self.rollout is None else self.rollout.encode())
            except Error as error:
                advice = 'send "persist": false to make the change on this server alone, until it restarts'
                raise error_for(error.code, f"{error.message}; {advice}") from None
            self.stored = self.rollout

    def activate(self, serving: Mapping[int, ModelVersion], previous: VersionSelection | None) -> None:
        rollout, name = self.rollout, self._model.name
        before = previous if isinstance(previous, RolloutSelection) else None
        if rollout != (None if before is None else before.rollout):
            log.info("model '%s': %s", name, rollout or "its version_policy chooses the live version")
        canary = None if before is None else before.canary
        self.canary = self.router = None
        if rollout is None or rollout.staged is None or not serving:
            return
        if rollout.staged not in self.versions:
            log.warning("model '%s' asks for version %d, which has no folder", name, rollout.staged)
        if rollout.staged not in serving:
            return
        live, staged = serving[rollout.live], serving[rollout.staged]
        # The old canary goes on, with its counts, if its models are the same.
        if canary is None or (canary.live, canary.staged) != (live, staged):
            canary = Canary(live, staged)
        canary.share, canary.mirror = rollout.share, rollout.mirror
        self.canary = canary
        if rollout.share:
            self.router = canary.choose


def rolled_out(policy: Mapping[str, Any] | None, available: Collection[int], rollout: Rollout) -> list[int]:
    """The versions to serve. The policy `latest` ignores those above the live one, which wait to be staged."""
    is_latest = not policy or "latest" in policy
    chosen = wanted_versions(policy, [version for version in available if version <= rollout.live or not is_latest])
    return sorted(version for version in available if version in (*chosen, rollout.live, rollout.staged))


def _check_exists(question: VersionQuestion, rollout: Rollout) -> None:
    for version in (rollout.live, rollout.staged):
        if version is not None and version not in question.available:
            held = ", ".join(map(str, question.available))
            raise NotFound(f"{question.source.folder} has no version {version}, only {held}")
