"""Playing episodes. Loads no torch: workers send text and get token ids back."""

__all__: list[str] = []
