"""An assigned partition, and each of its messages from its first attempt to the acknowledgement of its answer."""

from collections import deque
from collections.abc import Sequence
from operator import methodcaller
from typing import NamedTuple

from confluent_kafka import Message

from despina.plugins.errors import InvalidArgument
from despina.plugins.gateway import Request
from despina_kafka.messages import Inference, Record

OVERHEAD = 1024
"""What a message weighs besides its key and value, so that one budget of bytes limits their number too."""

# For a name that is not UTF-8, confluent-kafka sets an error and yet returns a list, with a null pointer that crashes
# Python. A call from C turns that into a SystemError. `message.headers()` does not, once Python has optimized the call.
_headers_of = methodcaller("headers")


class Fetched(NamedTuple):
    """Messages of one partition that the reader took together, each with its weight."""

    messages: deque[tuple[Message, int]]
    at: float
    """By `time.monotonic()`."""


class Job:
    """A message that has been started. Rare fields default at class level."""

    headers: Sequence[tuple[str, bytes | None]] = ()
    inference: Inference | None = None
    model = ""
    is_busy = False
    """Whether it is in the engine or in a thread."""
    request: Request | None = None
    """While it is in the engine."""
    record: Record | None = None
    """Its answer or its dead letter, once it has one."""
    acknowledged = False
    cause = ""
    """Why it is a dead letter, if it is one."""
    code = ""
    failures = 0
    """Attempts that the model failed, or died in."""
    was_refused = False
    """Whether it has stalled its partition."""
    sequence: int | str = 0
    """The sequence whose turn it has."""
    parked_behind: int | str = 0
    """The sequence whose turn it had to wait for."""

    def __init__(self, partition: "Partition", message: Message, weight: int, fetched_at: float) -> None:
        self.partition = partition
        self.message = message
        self.weight = weight
        self.fetched_at = fetched_at
        self.offset: int = message.offset()  # type: ignore[assignment]
        self.origin = f"{partition.name}/{self.offset}"

    def read_headers(self) -> None:
        """Call it once, and read a message's headers in no other way."""
        try:
            self.headers = _headers_of(self.message) or ()
        except (SystemError, UnicodeDecodeError):
            raise InvalidArgument("the name of one of its headers is not UTF-8") from None


class Partition:
    """Lasts from one assignment to its revocation. A message goes through `waiting`, `running` and `sent`, in order.

    The reader's thread writes `taken`, `end` and `paused`, and the loop everything else. Either may read any number.
    """

    def __init__(self, topic: str, index: int) -> None:
        self.topic, self.index = topic, index
        self.name = f"{topic}/{index}"
        self.waiting: deque[Fetched] = deque()
        self.running: deque[Job] = deque()
        """Started, and not yet with the producer. One that has its record waits here for those before it."""
        self.sent: deque[Job] = deque()
        """With the producer. One that has been acknowledged waits here for those before it."""
        self.retries: list[Job] = []
        """Those of `running` that wait to make a request, by offset. Nothing new starts while there are any."""
        self.busy = 0
        """How many of `running` are in the engine or in a thread."""
        self.decoding = False
        """Whether a message is being decoded the slow way. None may reach its model before that one."""
        self.sequences: set[int | str] = set()
        """Those that have a step under way. The next step waits, since this one may have to be tried again."""
        self.position = -1
        """The first offset whose answer is not acknowledged, which is the one to commit. -1 before any message."""
        self.end = -1
        """The offset after the partition's last message, as last heard."""
        self.taken = self.finished = 0
        """The weight of all messages that were fetched, and of those before `position`."""
        self.stalled_since = 0.0
        """When a model began to refuse it for the time being, or 0."""
        self.retry_at = 0.0
        self.paused = False
        self.closing = False
        """Whether it is being given up: what is under way may finish, and nothing starts."""
        self.closed = False
        """Whether it has been given up. Whatever ends now is ignored, and the next owner repeats it."""

    @property
    def held(self) -> int:
        """The weight of its messages that are in memory."""
        return self.taken - self.finished

    def advance(self) -> None:
        """Move `position` past the answers that have been acknowledged without a gap."""
        sent, job, weight = self.sent, None, 0
        while sent and sent[0].acknowledged:
            job = sent.popleft()
            weight += job.weight
        if job is not None:
            self.position = job.offset + 1
            self.finished += weight
