"""Finds the servers' programs on the machine, and fetches the missing ones into a cache."""

import asyncio
import fcntl
import os
import re
import shutil
import ssl
import subprocess
import sys
import tarfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from connector.errors import Fatal
from connector.sandbox.processes import Supervisor, unprivileged_user

POSTGRES_VERSIONS = range(14, 19)
JAVA_VERSION_MIN = 17
KAFKA_VERSION = "4.3.2"
REGISTRY_VERSION = "2.3.1.Final"
SLF4J = "org.slf4j:slf4j-simple:1.7.36"
MAVEN_PLUGIN = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1"


def cache() -> Path:
    if chosen := os.environ.get("WALFERRY_CACHE"):
        return Path(chosen).absolute()
    if unprivileged_user():
        # PostgreSQL runs as another user, who cannot read under root's home.
        return Path("/var/cache/walferry")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "walferry"


def postgres(version: int | None) -> Path:
    """The folder of PostgreSQL's programs. A fetched one comes with pgvector."""
    if version is None:
        on_path = [Path(found).resolve() for found in [shutil.which("postgres")] if found]
        for program in [*on_path, *sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"), reverse=True)]:
            if _major_version(program) in POSTGRES_VERSIONS and program.with_name("initdb").exists():
                return program.parent
        version = POSTGRES_VERSIONS[-1]
    return from_conda_forge(f"postgresql-{version}", [f"postgresql={version}", "pgvector"]) / "bin"


def java(*, with_compiler: bool = False) -> Path:
    found = shutil.which("javac" if with_compiler else "java") and shutil.which("java")
    if found and _major_version(Path(found)) >= JAVA_VERSION_MIN:
        return Path(found).resolve()
    return (_fetched_java_tools() / "bin" / "java").resolve()


def kafka() -> Path:
    return jars(f"kafka-{KAFKA_VERSION}", [f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}", SLF4J])


def registry() -> Path:
    def fetch(folder: Path) -> None:
        artifact = f"io.apicurio:apicurio-registry-app:{REGISTRY_VERSION}:tar.gz:all"
        _maven(folder, "copy", f"-Dartifact={artifact}")
        (archive,) = folder.glob("*.tar.gz")
        with tarfile.open(archive) as packed:
            packed.extraction_filter = getattr(tarfile, "data_filter", None)  # absent before Python 3.11.4
            packed.extractall(folder)
        archive.unlink()

    return next(cached(f"apicurio-registry-{REGISTRY_VERSION}", fetch).glob("*-runner.jar"))


def jars(name: str, artifacts: Sequence[str], without: Iterable[str] = ()) -> Path:
    """A folder with these `group:artifact:version` and all that they need, but for `group:artifact`s."""

    def fields(coordinates: str) -> str:
        tags = zip(("groupId", "artifactId", "version"), coordinates.split(":"), strict=False)
        return "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)

    def fetch(folder: Path) -> None:
        exclusions = "".join(f"<exclusion>{fields(unwanted)}</exclusion>" for unwanted in without)
        dependencies = "".join(
            f"<dependency>{fields(artifact)}<exclusions>{exclusions}</exclusions></dependency>"
            for artifact in artifacts
        )
        (folder / "pom.xml").write_text(
            f"<project><modelVersion>4.0.0</modelVersion>{fields('walferry:sandbox:1')}"
            f"<dependencies>{dependencies}</dependencies></project>"
        )
        _maven(folder, "copy-dependencies")

    return cached(name, fetch)


def _major_version(program: Path) -> int:
    """0 if the program does not run for the user that a server would run as."""
    user = unprivileged_user() if program.name == "postgres" else None
    try:
        said = subprocess.check_output(
            [program, "--version"], stderr=subprocess.DEVNULL, text=True, user=user.pw_uid if user else None
        )
    except (OSError, subprocess.CalledProcessError):
        return 0
    number = re.search(r"\d+", said)
    return int(number[0]) if number else 0


def cached(name: str, fetch: Callable[[Path], None]) -> Path:
    """The cache's folder of this name, filled first unless an earlier fetch ran to its end."""
    folder, done = cache() / name, cache() / f"{name}.done"
    if done.exists():
        return folder
    umask = os.umask(0o022)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (cache() / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fetch(folder)
                done.touch()
    except OSError as error:
        raise Fatal(
            f"Could not fetch {name} into {cache()}: {error}",
            "set WALFERRY_CACHE to a folder that you may write to, with 1 GB free.",
        ) from error
    finally:
        os.umask(umask)
    return folder


def from_conda_forge(name: str, specs: list[str]) -> Path:
    async def install(folder: Path) -> None:
        import rattler

        try:
            records = await rattler.solve(
                ["conda-forge"],
                specs,
                gateway=rattler.Gateway(cache_dir=cache() / "conda-index"),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(records, folder, cache_dir=cache() / "conda-packages", show_progress=True)
        except Exception as error:  # rattler's errors share no base class
            raise Fatal(
                f"Could not fetch {name} from conda-forge: {error}", "check the network, and try again."
            ) from error

    def fetch(folder: Path) -> None:
        print(f"Fetching {name} into {cache()}", file=sys.stderr)
        asyncio.run(install(folder))

    return cached(name, fetch)


def _fetched_java_tools() -> Path:
    return from_conda_forge("java", ["openjdk=21", "maven=3"])


def _trust_store() -> Path | None:
    """The machine's certificate authorities for a fetched Java, whose own list lacks that of a company's proxy."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

    if not (bundle := ssl.get_default_verify_paths().cafile):
        return None
    with warnings.catch_warnings(action="ignore"):  # some old roots break today's rules
        roots = x509.load_pem_x509_certificates(Path(bundle).read_bytes())
        entries = [pkcs12.PKCS12Certificate(root, b"root%d" % number) for number, root in enumerate(roots)]
    store = cache() / f"trusted-{os.getpid()}.p12"
    store.write_bytes(pkcs12.serialize_java_truststore(entries, NoEncryption()))
    return store.replace(cache() / "trusted.p12")


def _maven(folder: Path, goal: str, *options: str) -> None:
    maven = shutil.which("mvn") or _fetched_java_tools() / "bin" / "mvn"
    java_home = java().parent.parent
    command = [maven, "--batch-mode", f"{MAVEN_PLUGIN}:{goal}", f"-DoutputDirectory={folder}", *options]
    command.append(f"-Dmaven.repo.local={cache() / 'maven'}")
    if java_home.is_relative_to(cache().resolve()) and (trusted := _trust_store()):
        command += [f"-Djavax.net.ssl.trustStore={trusted}", "-Djavax.net.ssl.trustStoreType=PKCS12"]
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.completed} files")
    with (
        Supervisor() as supervisor,
        Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True)) as bar,
    ):
        task = bar.add_task(f"Fetching {folder.relative_to(cache()).parts[0]}", total=None)
        process = supervisor.spawn("maven", command, cwd=folder, env={"JAVA_HOME": str(java_home)})
        while process.exit_code is None:
            try:
                process.wait(0.2)
            except subprocess.TimeoutExpired:
                continue
            finally:
                files = process.output().count("Downloaded from")
                bar.update(task, completed=files)
        process.finish(f"fetch {folder.name} with Maven")
        bar.update(task, total=files)
