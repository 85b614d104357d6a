"""Stands in for a server that a command cannot or need not ask, so that a discovery can still judge the tables."""

from collections.abc import Collection

from connector.model.publication import PublicationMember
from connector.model.tables import Table


class Offline:
    """It has no WAL, no publication and no topics, and it objects to nothing."""

    goes_via_root = False

    def present_lsn(self) -> int:
        return 0

    def read(self) -> bool:
        return False

    def member(self, oid: int) -> PublicationMember | None:
        return None

    def check(self, *, first_start: bool) -> None:
        pass

    def check_table(self, table: Table, where: str | None) -> None:
        pass

    def try_where(self, table: Table, where: str) -> None:
        pass

    def partition_counts(self) -> dict[str, int]:
        return {}

    def exists(self, name: str) -> bool:
        return False

    def with_records(self, names: Collection[str]) -> list[str]:
        return []

    def ever_written(self, names: Collection[str]) -> list[str]:
        return []

    def would_take(self, subject: str, schema: str) -> bool:
        return True
