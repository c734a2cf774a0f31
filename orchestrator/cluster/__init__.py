"""Where the work runs: in this process, or in Ray actors. Only this package starts or calls them."""

__all__: list[str] = []
