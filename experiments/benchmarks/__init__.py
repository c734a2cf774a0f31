"""The scripts behind the measurements in the docs.

They may use private names, and Drillyard imports none of them.
"""

import os

import orchestrator  # noqa: F401  It sets how long OpenMP's threads spin, which must come before torch is imported.


def with_default_threads() -> None:
    """Undo that setting for the libraries and programs that are loaded from now on, since a peer keeps its defaults."""
    os.environ["GOMP_SPINCOUNT"] = "300000"  # This is OpenMP's default. Unset, a child process would get ours again.
