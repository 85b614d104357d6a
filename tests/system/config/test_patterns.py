import pytest


@pytest.mark.long
@pytest.mark.any_postgres
def test_no_table_name_stalls_a_running_connector(rig):
    rig.sql("CREATE TABLE first_log (id int PRIMARY KEY)")
    rig.configure(tables=[r"/public\.(\w+_?)+_log/"])
    connector = rig.start()
    # A matcher that backtracks tries each way to cut this name into words.
    rig.sql(f"CREATE TABLE {'a' * 63} (id int PRIMARY KEY)")
    rig.sql("CREATE TABLE late_log (id int PRIMARY KEY); INSERT INTO late_log VALUES (1)")
    rig.wait_for_events("late_log", 1)
    rig.stop(connector)
    rig.command("check")
