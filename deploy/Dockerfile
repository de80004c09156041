# From the project's root: docker build -f deploy/Dockerfile -t traind [--build-arg BACKEND=cuda] .

# Debian 12, or an image that is derived from it.
ARG BASE=debian:12-slim

# What the build and the image share: the system, and a GPU's SDK. The container runtime adds the host's driver.
FROM ${BASE} AS base
# cpu, cuda or rocm. hipRTC compiles the kernels at run time, so ROCm's compiler stays in the image.
ARG BACKEND=cpu
COPY scripts/requirements/cuda.txt /tmp/
RUN set -e; case $BACKEND in \
      cpu) ;; \
      cuda) apt-get update; apt-get install -y --no-install-recommends python3-pip; \
            pip install --no-cache-dir --target /opt/cuda --requirement /tmp/cuda.txt; \
            ls -d /opt/cuda/nvidia/*/lib >/etc/ld.so.conf.d/cuda.conf; ldconfig; \
            apt-get purge -y --autoremove python3-pip ;; \
      rocm) apt-get update; apt-get install -y --no-install-recommends hipcc libamdhip64-dev rocm-device-libs ;; \
      *) echo "BACKEND is $BACKEND, and must be cpu, cuda or rocm" >&2; exit 2 ;; \
    esac; rm -rf /tmp/cuda.txt /var/lib/apt/lists/*

FROM base AS build
WORKDIR /src
COPY scripts/setup scripts/common.sh scripts/
RUN scripts/setup --no-build
COPY . .
ARG CCACHE_DIR=/var/cache/ccache
RUN --mount=type=cache,target=/var/cache/ccache CCACHE_BASEDIR=/src CCACHE_NOHASHDIR=1 \
    CMAKE_PREFIX_PATH=$(ls -d /opt/cuda/nvidia/* 2>/dev/null | paste -sd:) scripts/package

FROM base
COPY --from=build /src/build/traind_*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/traind_*.deb ca-certificates curl \
    && rm -rf /tmp/traind_*.deb /var/lib/apt/lists/* \
    && useradd --uid 7070 --user-group --home-dir /var/lib/traind traind \
    && install -d -m 700 -o traind -g traind /var/lib/traind
USER 7070:7070
# It makes /var/lib/traind the state directory of the daemon, and of a trainctl that runs beside it.
ENV XDG_STATE_HOME=/var/lib
VOLUME /var/lib/traind
# The data root.
WORKDIR /data
EXPOSE 7070 7071
HEALTHCHECK --start-period=150s CMD ["sh", "-c", \
    "for scheme in http https; do curl -fsk --noproxy '*' $scheme://127.0.0.1:7071/healthz && exit; done; exit 1"]
ENTRYPOINT ["traind", "--grpc", "0.0.0.0:7070", "--http", "0.0.0.0:7071"]
