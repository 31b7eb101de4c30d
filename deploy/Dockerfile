# From the repository's root: docker build -f deploy/Dockerfile -t perdure .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY kernel kernel
COPY proto proto
COPY migrations migrations
COPY server server
COPY clients/perdure clients/perdure
RUN python -m venv /opt/perdure && /opt/perdure/bin/pip install --no-cache-dir .

FROM python:3.12-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/perdure --shell /usr/sbin/nologin perdure \
    && install -d -o perdure -g perdure -m 700 /var/lib/perdure /var/lib/perdure/workspaces /var/cache/perdure
COPY --from=build /opt/perdure /opt/perdure
ENV PATH=/opt/perdure/bin:$PATH PERDURE_DATA_DIR=/var/lib/perdure PERDURE_CACHE_DIR=/var/cache/perdure
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# Mount perdure.toml, and the modules that it names, here.
WORKDIR /etc/perdure
EXPOSE 7437 7438 9464
# tini reaps what tools leave behind, with -s even if it is not process 1, and passes signals to the daemon alone.
ENTRYPOINT ["tini", "-s", "--", "perdure"]
CMD ["serve"]
