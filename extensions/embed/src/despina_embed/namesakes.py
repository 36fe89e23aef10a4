"""Notices NVIDIA's own `tritonserver` and `tritonfrontend`, which pip installs over ours without a word."""

import importlib.metadata


def conflict() -> str:
    """What is wrong and how to mend it, or nothing."""
    found = [name for name in ("tritonserver", "tritonfrontend") if any(importlib.metadata.distributions(name=name))]
    if not found:
        return ""
    return (
        f"NVIDIA's {' and '.join(found)} and Despina's despina-embed are installed in one environment, and their "
        f"modules have the same names. To use Despina's: pip uninstall {' '.join(found)} despina-embed, then install "
        "despina-embed again. To use NVIDIA's: uninstall the same packages, then install NVIDIA's again"
    )


def refuse_conflict() -> None:
    if found := conflict():
        raise ImportError(found)
