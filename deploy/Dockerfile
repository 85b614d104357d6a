# From the project's root: docker build -f deploy/Dockerfile -t walferry .
# BASE is any Debian-like image with Python 3.11+, its venv module and its headers.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
RUN command -v gcc || (apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev)
WORKDIR /source
COPY requirements requirements
RUN python3 -m venv /opt/build \
 && /opt/build/bin/pip install --no-cache-dir --require-hashes -r requirements/build.txt \
 && python3 -m venv /opt/walferry \
 && /opt/walferry/bin/pip install --no-cache-dir --require-hashes -r requirements/run.txt
COPY . .
RUN /opt/build/bin/pip wheel --no-cache-dir --no-deps --no-build-isolation --wheel-dir /wheels . \
 && /opt/walferry/bin/pip install --no-cache-dir --no-deps /wheels/*.whl \
 && /opt/walferry/bin/walferry --version | grep "compiled transcoder"

FROM ${BASE}
COPY --from=build /opt/walferry /opt/walferry
RUN useradd --uid 10001 --no-create-home walferry \
 && install -d -o walferry /var/spool/walferry
# Nothing but the spool is ever written, so the root file system can be read-only.
VOLUME /var/spool/walferry
ENV PATH=/opt/walferry/bin:$PATH TMPDIR=/var/spool/walferry
USER 10001
WORKDIR /etc/walferry
EXPOSE 9187
HEALTHCHECK --interval=15s --timeout=5s --start-period=15s \
    CMD ["python3", "-I", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9187); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["walferry"]
CMD ["run"]
