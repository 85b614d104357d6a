import contextlib
import itertools
import threading

from connector.sandbox.processes import Supervisor


def test_the_folder_goes_even_while_a_thread_still_makes_files_in_it():
    def write():
        with contextlib.suppress(FileNotFoundError):
            for number in itertools.count():
                (supervisor.folder / f"late-{number}").touch()
                if ended.wait(0.002):
                    return

    ended = threading.Event()
    with Supervisor() as supervisor:
        for number in range(3000):
            (supervisor.folder / str(number)).touch()
        (writer := threading.Thread(target=write)).start()
    ended.set()
    writer.join()
    assert not supervisor.folder.exists()
