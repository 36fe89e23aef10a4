"""For reading a version's statistics, and writing a page for Prometheus."""

from despina.base.control import CountDroppedLogLines, CountRefusals, MetricsPage
from despina.engine.statistics.counters import BOUNDS, PHASES
from despina.engine.statistics.distribution import Distribution
from despina.protocol.prometheus import CONTENT_TYPE, Family, Page, label_text

__all__ = [
    "BOUNDS",
    "CONTENT_TYPE",
    "PHASES",
    "CountDroppedLogLines",
    "CountRefusals",
    "Distribution",
    "Family",
    "MetricsPage",
    "Page",
    "label_text",
]
