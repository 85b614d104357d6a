from connector.cli.common import DEFAULT_CONFIG, ConfigOption, command, say


def create_slot(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Begin a takeover from decoderbufs or wal2json.

    It creates Walferry's publication and slot while Debezium runs, and waits until Debezium has passed the slot's
    start. It is safe to interrupt this, and to run it again.
    """
    with command(config) as file:
        from connector.commands import create_slot

        create_slot.create_slot(file.settings(), say)
