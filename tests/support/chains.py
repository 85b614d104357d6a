"""Debezium's properties for chains of transforms."""

TYPES = {
    "unwrap": "io.debezium.transforms.ExtractNewRecordState",
    "outbox": "io.debezium.transforms.outbox.EventRouter",
    "decode": "io.debezium.connector.postgresql.transforms.DecodeLogicalDecodingMessageContent",
    "logical": "io.debezium.transforms.ByLogicalTableRouter",
    "to_logical": "io.debezium.transforms.ToLogicalTopicRouter",
    "partition": "io.debezium.transforms.partitions.PartitionRouting",
    "route": "org.apache.kafka.connect.transforms.RegexRouter",
    "cast": "org.apache.kafka.connect.transforms.Cast$Value",
    "replace": "org.apache.kafka.connect.transforms.ReplaceField$Value",
    "to_key": "org.apache.kafka.connect.transforms.ValueToKey",
    "bare": "org.apache.kafka.connect.transforms.ExtractField$Key",
    "filter": "org.apache.kafka.connect.transforms.Filter",
}


def chain(**steps):
    options = {f"transforms.{alias}.{name}": value for alias, its in steps.items() for name, value in its.items()}
    return {"transforms": ",".join(steps), **{f"transforms.{alias}.type": TYPES[alias] for alias in steps}, **options}


def predicate(regex=None):
    """Its alias is `p`."""
    kind = f"org.apache.kafka.connect.transforms.predicates.{'TopicNameMatches' if regex else 'RecordIsTombstone'}"
    return {"predicates": "p", "predicates.p.type": kind} | ({"predicates.p.pattern": regex} if regex else {})
