"""Folders in an object store. Commands work on a local copy, which a thread keeps the store up with.

It knows the order in which a folder's files may appear, and nothing of what they hold.
"""

from orchestrator.runs.stores.staging import Location, fetched, put_file, staged, stored_names

__all__ = ["Location", "fetched", "put_file", "staged", "stored_names"]
