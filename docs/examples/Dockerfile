# The first stage builds the kernels with no GPU; the second serves them with no compiler.
# From the root of aiter_lite's source:  docker build -f docs/examples/Dockerfile .
FROM python:3.15-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ clang-22 lld-22
COPY . /src
RUN python -m venv /opt/venv && /opt/venv/bin/pip install /src
# Name the servers' CPU level: plain "cpu" would mean the builder's.
ARG TARGETS=gfx942,gfx950,cpu:x86-64-v3
RUN AITER_LITE_CACHE=/opt/kernels /opt/venv/bin/aiter-lite prewarm --target "$TARGETS"

# To serve on a GPU, add its runtime (libamdhip64), or the framework that brings one.
FROM python:3.15-slim-bookworm
# Without libgomp1, CPU kernels run on one thread.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/venv /opt/venv
COPY --from=build /opt/kernels /opt/kernels
ENV PATH=/opt/venv/bin:$PATH AITER_LITE_PREBUILT=/opt/kernels AITER_LITE_NO_JIT=1
USER 1000
ARG TARGETS=gfx942,gfx950,cpu:x86-64-v3
RUN aiter-lite prewarm --check --target "$TARGETS"
