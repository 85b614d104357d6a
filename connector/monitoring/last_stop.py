"""Records why `run` stopped at an undeliverable change. `walferry check` needs it, as it does not read the stream."""

import hashlib

from connector.config import Settings
from connector.delivery import resume
from connector.errors import Undeliverable
from connector.state.status import Stop

SCHEMA_BYTES_MAX = 200_000  # the whole status must fit in one Kafka record


def of(error: Undeliverable, settings: Settings) -> Stop | None:
    if len(error.schema or "") > SCHEMA_BYTES_MAX:
        return None
    return Stop(
        problem=error.problem,
        fix=error.fix,
        topic=error.topic,
        config=config_hash(settings),
        size_bytes=error.size_bytes,
        avro_schema=error.schema,
    )


def config_hash(settings: Settings) -> str:
    deciding = (
        resume.config_fingerprint(settings),
        settings.on_bad_row or "stop",
        settings.kafka.client.get("message.max.bytes"),
    )
    return hashlib.sha256(repr(deciding).encode()).hexdigest()[:16]
