from connector.cli.common import DEFAULT_CONFIG, ConfigOption, command


def schemas(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Print the Avro schemas that the config needs.

    Use it if Walferry may not register them itself.
    Each line is JSON, with the `subject` and its `schema`. It asks only PostgreSQL.
    """
    with command(config) as file:
        from connector.commands.schemas import registrations

        for line in registrations(file.settings()):
            print(line)
