import os

import pytest

from despina.base.cgroups import usable_memory
from despina.testing import write_model


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("", {}, None),
        ("0::/", {"memory.max": "max"}, None),
        ("0::/", {"memory.max": "1000"}, 1000),
        ("0::/pod/container", {"pod/memory.max": "500", "pod/container/memory.max": "900"}, 500),
        ("0::/ours", {"theirs/memory.max": "500"}, None),
        ("3:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
        ("3:memory:/docker/unmounted", {"memory/memory.limit_in_bytes": "700"}, 700),
        ("4:cpu:/other\n3:memory:/job", {"memory/other/memory.limit_in_bytes": "1"}, None),
    ],
)
def test_the_tightest_limit_counts_or_else_the_machines_memory(tmp_path, membership, limits, expected):
    files = {f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in limits.items()}
    root = write_model(tmp_path, "root", None, files | {"proc/self/cgroup": membership})
    assert usable_memory(root) == (expected or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
