import io
import subprocess
import tarfile
from pathlib import Path

import pytest

LAST_RELEASE = "ba96952"


@pytest.fixture(scope="session")
def old_code(tmp_path_factory):
    folder, clone = tmp_path_factory.mktemp("last-release"), Path(__file__).parents[3]
    archive = subprocess.run(["git", "archive", LAST_RELEASE], cwd=clone, capture_output=True, check=False)
    if archive.returncode:
        pytest.fail(
            f"This test needs the commit {LAST_RELEASE}, which `git fetch --unshallow` brings to a shallow clone. "
            f"git said: {archive.stderr.decode()}"
        )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
