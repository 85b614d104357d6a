# The rest of this module is typed by its readable twins: see events/transcoder.py.

def take_copy_data(
    pgconn: int, get: int | None, free: int | None, out: list[bytes], bytes_max: int
) -> tuple[int, int]: ...
