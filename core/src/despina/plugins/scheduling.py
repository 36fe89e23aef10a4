"""For writing a scheduler, or a policy for the dynamic batcher. `despina_scheduler` puts either to use."""

from despina.scheduling.deadlines import Deadlines, sooner
from despina.scheduling.decision import BatchRule, cut_batch
from despina.scheduling.dynamic import BatchPolicy, DynamicBatcher
from despina.scheduling.queue import Queue
from despina.scheduling.scheduler import Scheduler, queue_full

__all__ = [
    "BatchPolicy",
    "BatchRule",
    "Deadlines",
    "DynamicBatcher",
    "Queue",
    "Scheduler",
    "cut_batch",
    "queue_full",
    "sooner",
]
