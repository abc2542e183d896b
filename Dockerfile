# Both images must be of one Debian or Ubuntu release.
ARG BUILD_IMAGE=debian:bookworm-slim
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
# Apart from the sources, so that a change to them installs nothing again.
COPY scripts/common.sh scripts/
RUN root=/src bash -ec 'source scripts/common.sh; install_build_packages dpkg-dev'
COPY . .
ARG STATECACHE_JOBS
# To share a host's ccache, mount it and give these the host's values.
ARG CCACHE_DIR=/var/cache/ccache
ARG STATECACHE_WERROR
ARG LANG
ARG LC_ALL
RUN --mount=type=cache,target=/var/cache/ccache ./dev package

FROM ${RUNTIME_IMAGE}
COPY --from=build /src/build/package/*.deb /tmp/
# The ids are fixed, so that volumes keep their owner and an engine's container can join the group.
RUN groupadd --gid 10001 statecache \
 && groupadd --gid 10002 statecache-clients \
 && useradd --uid 10001 --gid statecache --groups statecache-clients --home-dir /var/lib/statecache \
      --shell /usr/sbin/nologin --no-log-init statecache \
 && apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends /tmp/*.deb \
 && rm -rf /tmp/*.deb /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /var/cache/apt/*.bin \
 && install -d -m 0700 -o statecache -g statecache /var/lib/statecache \
 && install -d -m 2755 -o statecache -g statecache-clients /run/statecache

# The socket takes its group from its directory. The admin socket stays out of that directory, which engines mount.
ENV STATECACHE_CONFIG=/etc/statecache/statecache.toml \
    STATECACHE_DATA_DIR=/var/lib/statecache/store \
    STATECACHE_SOCKET=/run/statecache/data.sock \
    STATECACHE_SOCKET_MODE=0660 \
    STATECACHE_ADDRESS=/run/statecache/data.sock \
    STATECACHE_ADMIN_SOCKET=/var/lib/statecache/admin.sock
USER 10001:10001
VOLUME ["/var/lib/statecache", "/run/statecache"]
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["statecache", "status", "--timeout", "4s"]
ENTRYPOINT ["statecached"]
