from connector.state.checkpoint import Checkpoint


def checkpoint(**changes):
    fields = {"name": "p", "system_id": "1", "timeline": 1, "database": "db", "slot": "p", "publication": "p"}
    return Checkpoint(**fields | {"epoch": 1, "position": None, "published_lsn": 0, "confirm_lsn": 0} | changes)
