"""Registers and fetches Avro schemas, and turns the registry's errors into Walferry's."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

from connector.config.settings import RegistrySettings
from connector.errors import BadSetting, Fatal, Incompatible, TableError, Transient

# The client retries only once, because the session does the retrying.
_DEFAULTS = {"timeout": 10, "max.retries": 1, "retries.wait.ms": 50}
_NUMBERS = re.compile(r"timeout|cache\..*|max\.retries|retries\..*")
_AS_A_TYPE = r'(?:(?<=[\[,])|(?<="type":)|(?<="items":))\s*'
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_TRANSIENT_STATUSES = (408, 429)


class SchemaRegistry:
    def __init__(self, settings: RegistrySettings) -> None:
        properties: dict[str, Any] = {**_DEFAULTS, **settings.client, "url": settings.url}
        for name, text in settings.client.items():
            if _NUMBERS.fullmatch(name):
                with suppress(ValueError):
                    properties[name] = float(text) if name == "timeout" else int(text)
        try:
            if "url" in settings.client or isinstance(properties["timeout"], str):
                raise ValueError("`url` belongs one level up, and `timeout` is a number of seconds")
            self._client = SchemaRegistryClient(properties)
        except (ValueError, TypeError, OSError) as error:
            raise BadSetting(
                ("schema_registry", "client"),
                f"{error}.",
                "see the properties of confluent-kafka's SchemaRegistryClient.",
            ) from None
        self._host = urlsplit(settings.url.split(",")[0]).netloc.rpartition("@")[2]

    def register(self, subject: str, schema: str) -> int:
        with self._classified(subject):
            return self._client.register_schema(subject, _avro(schema))

    def would_take(self, subject: str, schema: str) -> bool:
        with self._classified(subject), _unless_missing():
            return self._client.test_compatibility(subject, _avro(schema))
        return True

    def reach(self) -> None:
        with self._classified("the list of subjects"):
            self._client.get_subjects()

    def schema(self, schema_id: int) -> str | None:
        with self._classified(f"the schema {schema_id}"), _unless_missing():
            return self._whole(self._client.get_schema(schema_id))
        return None

    def forget(self) -> None:
        """Clears the client's cache, which keeps a schema even after the registry has lost it."""
        self._client.clear_caches()

    def latest(self, subject: str) -> tuple[int, str] | None:
        with self._classified(subject), _unless_missing():
            found = self._client.get_latest_version(subject)
            return found.schema_id or 0, self._whole(found.schema)
        return None

    def _whole(self, schema: Schema) -> str:
        """The schema's text, with each referenced schema inlined at its first use.

        A key's schema is stored as this text and later compared with it, so a parser must not rewrite it.
        """
        text = schema.schema_str or ""
        for reference in schema.references or ():
            part = self._whole(self._client.get_version(reference.subject or "", reference.version or 1).schema)
            namespace, _, name = map(re.escape, (reference.name or "").rpartition("."))
            text = part.join(re.split(rf'{_AS_A_TYPE}"(?:{namespace}\.)?{name}"', text, maxsplit=1))
        return text

    @contextmanager
    def _classified(self, what: str) -> Iterator[None]:
        registry = f"The schema registry at {self._host}"
        try:
            yield
        except SchemaRegistryError as error:
            status = error.http_status_code
            said = str(error.error_message)[:500]
            if status == 409:
                raise Incompatible(said) from None
            if status >= 500 or status in _TRANSIENT_STATUSES:
                raise Transient(f"{registry} answered {status}: {said}") from None
            if status in (401, 403):
                fix = "check `basic.auth.user.info` under `schema_registry.client`, and that user's rights."
                raise Fatal(f"{registry} refused the user or the password, with {status}.", fix) from None
            if status == 422:  # such as a subject that is read-only
                raise TableError(f"{registry} refused {what}: {said}", "mend that, or choose a new `topic`.") from None
            fix = "check `schema_registry.url`. Apicurio has Confluent's API under /apis/ccompat/v6 or v7."
            raise Fatal(f"{registry} refused {what} with {status}: {said}", fix) from None
        except Exception as error:  # the client passes on whatever its HTTP library raises
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                fix = "name its certificate authority in `ssl.ca.location` under `schema_registry.client`."
                raise Fatal(f"{registry} has a certificate that is not accepted: {error}", fix) from None
            raise Transient(f"Cannot reach the schema registry at {self._host}: {error!r}") from error

    def close(self) -> None:
        self._client.__exit__()


def _avro(schema: str) -> Schema:
    """Apicurio refuses a schema in which a string begins with a brace, unless that is escaped."""
    return Schema(_STRING.sub(lambda it: it[0].replace("{", r"\u007b").replace("}", r"\u007d"), schema), "AVRO")


@contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except SchemaRegistryError as error:
        if error.http_status_code != 404:
            raise
