# One image for the head and the workers. From the root of the checkout:
#
#   docker build --file cluster/kuberay/Dockerfile --tag REGISTRY/raybench:latest .
#
# Add the packages that your ideas and tracks import. The ideas themselves travel with each sweep.
FROM python:3.11-slim-bookworm

# KubeRay's probes call wget, and raybench compiles its fastest kernels with the C compiler.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray

COPY pyproject.toml constraints.txt README.md LICENSE /opt/raybench/
COPY raybench /opt/raybench/raybench
COPY tracks /opt/raybench/tracks
COPY interventions /opt/raybench/interventions
COPY analysis /opt/raybench/analysis
# The constraints file pins the versions.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /opt/raybench/constraints.txt "/opt/raybench[data]" "ray[default]"

USER 1000
WORKDIR /home/ray
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
# Ray's memory monitor would kill its own workers, and not the run that took the memory.
ENV RAY_memory_monitor_refresh_ms=0
# GKE mounts NVIDIA's driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Without this file, a Ray head asks cloud metadata addresses where it runs.
RUN echo '{}' >ray_bootstrap_config.yaml
