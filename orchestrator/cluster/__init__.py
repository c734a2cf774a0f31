"""Where the work runs: in this process, or in Ray actors that are replaced when they are lost.

It wraps whatever classes it is given, and imports no learner, sampler or backend.
"""

__all__: list[str] = []
