"""Record digests of the data and the model folders that a run reads, so that a resume can refuse others.

On other data its scores would not compare, and on other weights its adapter and rewards would be wrong.
"""

import hashlib
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from envs.data.stores import as_uri, hub_digests, open_store, shown
from orchestrator.config.mix import member_configs
from orchestrator.config.model_source import MODELS_RECORD, ModelSource
from orchestrator.config.schema import MLP, EnvConfig
from orchestrator.config.secret_search import texts_in
from orchestrator.config.secrets import expand_references
from orchestrator.core.errors import UsageError
from orchestrator.core.files import Damaged, read_json, write_json
from orchestrator.core.machine import in_job_copy

_OPTIONS = ("data", "eval_data", "test_data", "table")
"""Only these options are hashed, because others may name files that the environment itself writes."""
_AT_ONCE = 2**24


class DataFiles:
    """The digests of a run's data files, hub data sets and generated rows, which its `data.json` records."""

    def __init__(self, folder: Path, configs: Iterable[EnvConfig]) -> None:
        """Hash the data. Make the environments in this process first, since that is when all but files are hashed."""
        self._record = folder / "data.json"
        self._hub = {_lasting_name(name): digest for name, digest in hub_digests.items()}
        named = {text for config in configs for text in _named(config)}
        digests = {_lasting_name(text): _digest(expand_references(text)) for text in sorted(named)}
        self._digests = {name: digest for name, digest in digests.items() if digest}

    def check_unchanged(self, way_on: str) -> None:
        """Raise `UsageError` if the data differs from the record. `way_on` ends the message with what else to do."""
        folder = self._record.parent
        try:
            record = read_json(self._record, {"sha256": dict}) if self._record.exists() else {"sha256": {}}
        except Damaged as error:
            raise UsageError(f"{error}. If the data files are as they were, delete it and resume") from None
        files, hub = record["sha256"], record.get("hub", {})
        changed = [name for name, digest in files.items() if self._digests.get(name) != digest]
        changed += [name for name, digest in self._hub.items() if hub.get(name, digest) != digest]
        if changed:
            raise UsageError(
                f"{' and '.join(changed)}: the data has changed since {folder} began, so its steps and scores would "
                f"not compare. Put the old data back, or {way_on}"
            )
        if unknown := [name for name in self._digests | self._hub if name not in files | hub]:
            message = "%s has no digest in data.json, so it cannot tell whether %s has changed since it began."
            logging.getLogger(__name__).warning(message, folder, " or ".join(unknown))
        self._hub = hub | self._hub

    def record(self) -> None:
        """Write the digests to `data.json`, if there are any."""
        if self._digests or self._hub:
            record = {"sha256": self._digests} | ({"hub": self._hub} if self._hub else {})
            write_json(self._record, record)


def _named(config: EnvConfig) -> list[str]:
    members = [one.options for one in member_configs(config)]
    return texts_in([options.get(name) for options in members for name in _OPTIONS])


def _lasting_name(text: str) -> str:
    """Return a name for a file that holds no password and stays the same from one Ray job to the next."""
    return shown(text) if as_uri(text) else str(in_job_copy(text) or text)


def _digest(location: str) -> str | None:
    """Return a file's SHA-256, or None for something that is not a file, such as a hub id or a column's name."""
    try:
        if (uri := as_uri(location)) is None:
            if not os.path.isfile(location):
                return None
            with open(location, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        return None if uri.startswith(("http:", "https:")) else _digest_in_store(uri)
    except OSError as error:
        raise UsageError(f"cannot read {shown(location)}: {error}") from None


def _digest_in_store(uri: str) -> str | None:
    try:
        system, path = open_store(uri)
    except ValueError:  # It is not a store's URI, but perhaps a database's address.
        return None
    if not system.get_file_info(path).is_file:
        return None
    digest = hashlib.sha256()
    with system.open_input_stream(path, compression=None) as stream:
        while part := stream.read(_AT_ONCE):
            digest.update(part)
    return digest.hexdigest()


class Models:
    """The digests of the model folders that a run reads, which are recorded in its `models.json`."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        """Hash the named models, and the base of each adapter. Names that are not folders are skipped."""
        self._record = folder / MODELS_RECORD
        given = [ModelSource(name) for name in dict.fromkeys(names) if name != MLP and Path(name).is_dir()]
        sources = [*given, *filter(None, (source.adapter_base() for source in given))]
        self._digests = {source: digest for source in sources if (digest := source.digest())}

    def check_unchanged(self) -> None:
        """Raise `UsageError` if a model differs from the record, and warn if there is no record."""
        if self._digests and not self._record.exists():
            message = "%s has no %s, so it cannot tell whether %s has been replaced since it began."
            names = " or ".join(source.name for source in self._digests)
            logging.getLogger(__name__).warning(message, self._record.parent, MODELS_RECORD, names)
        for source in self._digests:
            source.check_unchanged(self._record)

    def record(self) -> None:
        """Write the digests to `models.json`, if there are any."""
        if self._digests:
            digests = {source.name: digest for source, digest in self._digests.items()}
            write_json(self._record, {"sha256": digests})


def under_checkpoints(model: str) -> str:
    """Return the model that a run's checkpoints depend on: the base if `model` is an adapter, and otherwise `model`.

    Checkpoints replace an adapter that the run began with, so that adapter may change.
    """
    base = ModelSource(model).adapter_base() if Path(model).is_dir() else None
    return base.name if base else model
