"""Installed as users install it, away from the checkout."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from connector.sandbox import programs
from tests.support.demo import assert_demo_was_exact

CHECKOUT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
pytestmark = pytest.mark.timeout(900)


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, umask=0o022, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def source(folder):
    """A repository with what a commit of the working tree would hold, and no build products."""
    files = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).splitlines()
    for name in filter(lambda name: (CHECKOUT / name).exists(), files):
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, folder / "source" / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *words, cwd=folder / "source")
    return folder / "source"


def install(folder, requirement, python=sys.executable, env=os.environ):
    run(python, "-m", "venv", "--without-pip", folder / "venv")
    run(UV, "pip", "install", "--python", folder / "venv/bin/python", requirement, env=env)
    return folder / "venv/bin/walferry"


def test_the_demo_runs_from_a_wheel_for_an_ordinary_user_with_no_java_or_postgres(folder, source):
    run(sys.executable, "-m", "build", "--no-isolation", source)  # the wheel is built from the sdist
    wheel = as_manylinux(*(source / "dist").glob("*.whl"))
    assert len(list((source / "dist").glob("*.tar.gz"))) == 1
    shipped = {path.name for path in zipfile.Path(wheel, "connector/schemas/").iterdir()}
    assert shipped == {path.name for path in (CHECKOUT / "schemas").iterdir()}

    home, tools, as_user, python = folder / "home", folder / "bin", {}, sys.executable
    home.mkdir()
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.chown(home, nobody.pw_uid, nobody.pw_gid)
        as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        # Root's Python may lie where nobody else can read.
        python = conda_python()
    tools.mkdir(mode=0o755)
    for tool in ("sh", "bash", "dirname", "basename", "uname", "ls", "expr", "tr", "readlink", "sed", "cat"):
        (tools / tool).symlink_to(shutil.which(tool))
    kept = {name: value for name, value in os.environ.items() if name.upper().endswith(("_PROXY", "CERT_FILE"))}
    env = kept | {"HOME": str(home), "PATH": str(tools), "COLUMNS": "120", "LANG": "C.UTF-8"}

    walferry = install(folder, f"{wheel}[demo]", python)
    assert_demo_was_exact(run(walferry, "demo", "--seconds", "3", cwd=home, env=env, **as_user))
    assert (home / ".cache/walferry/java.done").exists()


def as_manylinux(wheel):
    """The step that cibuildwheel adds to a build. It fails if the module needs a library that users may lack."""
    run(
        UV, "tool", "run", "--with", "patchelf", "auditwheel", "repair", "--wheel-dir", wheel.parent / "repaired", wheel
    )
    (repaired,) = (wheel.parent / "repaired").glob("walferry-*manylinux*.whl")
    assert [name for name in zipfile.ZipFile(repaired).namelist() if ".libs/" in name] == []
    return repaired


@pytest.mark.parametrize(("platform", "tag", "arm"), [("linux", "manylinux", "aarch64"), ("macos", "macosx", "arm64")])
def test_wheels_are_set_up_for_each_python_and_processor(platform, tag, arm):
    arguments = f"ARGS=--platform {platform} --print-build-identifiers"
    listed = run("make", "--silent", "wheels", arguments, cwd=CHECKOUT).split()
    assert sorted(listed) == sorted(f"cp3{minor}-{tag}_{arch}" for minor in range(11, 15) for arch in ("x86_64", arm))


def conda_python():
    version = "{}.{}".format(*sys.version_info)
    return programs.from_conda_forge(f"python-{version}", [f"python={version}"]) / "bin/python"


def test_the_demo_runs_from_a_git_url(folder, source):
    walferry = install(folder, f"walferry[demo] @ git+file://{source}")
    assert_demo_was_exact(run(walferry, "demo", "--seconds", "3", cwd=folder, env=os.environ | {"COLUMNS": "120"}))


def test_without_a_compiler_the_twin_delivers_and_warns(folder, source, rig):
    walferry = install(folder, source, env=os.environ | {"CC": "false"})
    assert "reference transcoder" in run(walferry, "--version")
    assert "extra `demo`" in subprocess.run([walferry, "demo"], capture_output=True, text=True).stderr
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, n numeric(5,2))")
    rig.run()
    rig.sql("INSERT INTO t VALUES (1, 1.5); UPDATE t SET id = 2")
    connector = rig.sandbox.supervisor.spawn("walferry", [walferry, "run", "-c", rig.config_path, "--until", "now"])
    assert "compiled transcoder is missing" in rig.finish(connector)
    rig.assert_topic_equals_table("t")
