"""Backing up the database, and restoring it without reinstating authority that was consumed or revoked since."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Connection

from hopseal_broker.admin.deployment import Deployment
from hopseal_broker.admin.keys import renew_receipt_signatures
from hopseal_broker.config import Config
from hopseal_broker.errors import OperatorError
from hopseal_broker.keys.encryption import Vault
from hopseal_broker.keys.signing_keys import SigningKeys
from hopseal_broker.store import migrations
from hopseal_broker.store.audit import entries
from hopseal_broker.store.engine import backup_marker
from hopseal_broker.store.engine.database import Database
from hopseal_broker.store.engine.database_url import get_sqlite_path
from hopseal_broker.store.maintenance import reconciliation, replaced_database, restore, sqlite_files
from hopseal_broker.store.maintenance.replaced_database import ReplacedDatabase, UnreadableDatabase
from hopseal_broker.store.oauth import signing_keys


@dataclass(frozen=True, slots=True)
class RestoreResult:
    revoked_chain_count: int
    replaced_file: Path | None = None  # The new path of the replaced SQLite database.
    is_reconciled: bool = False  # True if the replaced database's withdrawals and receipts were applied.


def create_backup(config: Config, file: Path) -> None:
    live_file = _get_live_file(config, "Back it up with `pg_dump --format=custom --file=FILE DATABASE_URL`")
    if not live_file.is_file():
        raise OperatorError(f"There is no database at {live_file}. `hopseal serve` creates it.")
    if file.exists() or file.is_symlink():
        raise OperatorError(f"{file} exists, and a backup never overwrites. Use a new file name.")
    with sqlite_files.create_temporary_copy(live_file, sibling=file) as copy:
        sqlite_files.publish_file(copy, file)


def record_backup(config: Config, file: Path, *, actor: str | None) -> None:
    """Records the backup in the audit log, unless that would migrate the database under an older running broker."""
    if _has_current_schema(config):
        with Deployment(config).begin_audited_transaction("backup", actor=actor, file=str(file.absolute())):
            pass


def _has_current_schema(config: Config) -> bool:
    database = Database.open(config.database, config.directory, read_only=True)
    try:
        with database.open_connection() as connection:
            return migrations.is_current(connection)
    finally:
        database.engine.dispose()


def restore_backup(config: Config, file: Path, *, actor: str | None) -> RestoreResult:
    live_file = _get_live_file(config, "Run pg_restore into a new database, then `hopseal restore --finish` on that")
    if not file.is_file():
        raise OperatorError(f"There is no file at {file}. Use a file that `hopseal backup` wrote.")
    if live_file.exists() and live_file.samefile(file):
        raise OperatorError(
            f"{file} is the live database. If you restored it manually, run `hopseal restore --finish`."
        )
    timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    replaced_file = live_file.with_name(f"{live_file.name}.replaced-{timestamp}-{secrets.token_hex(2)}")
    # A backup that was copied over the database lacks the receipts that were issued after it.
    is_replaced_current = not sqlite_files.is_backup_file(live_file)
    with (
        sqlite_files.lock_database_exclusively(live_file) as locked_connection,
        sqlite_files.create_temporary_copy(file, sibling=live_file) as copy,
    ):
        # The revocations are committed before the swap, so that a crash cannot reinstate a chain.
        with _open_database(f"sqlite:///{copy.name}", copy.parent) as database:
            backup_path = str(file.absolute())
            replaced_context = (
                replaced_database.wrap_sqlite_connection(locked_connection) if locked_connection else nullcontext()
            )
            try:
                with replaced_context as replaced:
                    result = _revoke_restored_authority(
                        config,
                        database,
                        replaced,
                        actor=actor,
                        file=backup_path,
                        is_replaced_current=is_replaced_current,
                    )
            except UnreadableDatabase:
                result = _revoke_restored_authority(config, database, None, actor=actor, file=backup_path)
        sqlite_files.replace_database_file(
            copy, live_file, replaced_file=replaced_file, is_self_contained=locked_connection is not None
        )
    return RestoreResult(
        result.revoked_chain_count, replaced_file if replaced_file.exists() else None, result.is_reconciled
    )


def finish_restore(config: Config, *, actor: str | None, replaced_url: str | None = None) -> RestoreResult:
    """Revokes the authority in a database that was rolled back externally, by pg_restore or a disk snapshot."""
    live_file = get_sqlite_path(config.database, config.directory)
    if live_file and not live_file.is_file():
        raise OperatorError(f"There is no database at {live_file}. Run `hopseal restore FILE`.")
    with _open_database(config.database, config.directory) as database:
        if replaced_url is None:
            return _revoke_restored_authority(config, database, None, actor=actor, file=None)
        with replaced_database.open_replaced_database(replaced_url, config.directory) as replaced:
            replaced_file = get_sqlite_path(replaced_url, config.directory)
            is_same_file = bool(live_file and replaced_file and live_file.samefile(replaced_file))
            with database.open_connection() as connection:
                if is_same_file or replaced.is_same_postgresql_database(connection):
                    raise OperatorError("--replaced names the restored database. Pass the one that it replaces.")
                if not reconciliation.is_same_deployment(connection, replaced):
                    raise OperatorError("--replaced names a database that shares no key with the restored one.")
            return _revoke_restored_authority(config, database, replaced, actor=actor, file=None)


def _revoke_restored_authority(
    config: Config,
    database: Database,
    replaced: ReplacedDatabase | None,
    *,
    actor: str | None,
    file: str | None,
    is_replaced_current: bool = True,
) -> RestoreResult:
    vault = Vault(config.directory / config.secret_file)
    now = time.time()
    keys = SigningKeys(config.issuer, vault)
    preserved_state = restore.PreservedState()
    with database.begin_transaction() as connection:
        if stored_keys := signing_keys.list_signing_keys(connection):
            try:
                keys.load(stored_keys)
            except OperatorError:
                hint = f"Put the secret from the time of the backup at {vault.path}."
                raise OperatorError(f"The backup is encrypted under another secret. {hint}") from None
        elif file is None:
            raise OperatorError("No broker has used this database. Check that it is the one that you restored into.")
        restore_point = reconciliation.get_restore_point(connection)
        if replaced is not None:
            is_same_deployment = reconciliation.is_same_deployment(connection, replaced)
            if is_same_deployment:
                reconciliation.reconcile_database(connection, replaced)
                keys.load(signing_keys.ensure_signing_key(connection, keys.generate_key, now=now))
                _renew_all_receipt_signatures(connection, keys)
            preserved_state = restore.read_preserved_state(
                replaced, has_all_receipts=is_same_deployment and is_replaced_current
            )
        revoked_chain_count = restore.revoke_all_authority(connection, preserved_state, by=entries.OPERATOR, now=now)
        backup_marker.clear_marker(connection)
        entry = entries.build_entry(
            entries.OPERATOR, now=now, action="restore", login=actor, file=file, restore_point=restore_point
        )
        entries.add_entries(connection, entry)
    return RestoreResult(revoked_chain_count, is_reconciled=preserved_state.has_all_receipts)


def _renew_all_receipt_signatures(connection: Connection, keys: SigningKeys) -> None:
    cursor: str | None = ""
    while cursor is not None:
        cursor = renew_receipt_signatures(connection, keys, cursor=cursor)


def _get_live_file(config: Config, postgresql_hint: str) -> Path:
    live_file = get_sqlite_path(config.database, config.directory)
    if live_file is None:
        raise OperatorError(f"The database is PostgreSQL. {postgresql_hint}. The steps are in docs/backup.md.")
    return live_file


@contextmanager
def _open_database(url: str, directory: Path) -> Iterator[Database]:
    database = Database.open(url, directory, create=False)
    try:
        yield database
    finally:
        database.engine.dispose()
