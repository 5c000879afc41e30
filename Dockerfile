# An image for the head and the workers of kubernetes/rayjob.yaml. From this folder:
#   docker build -t YOUR-REGISTRY/headsweep .
FROM python:3.14-slim
# The probes of older KubeRay releases use wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 headsweep
COPY . /headsweep
WORKDIR /headsweep
RUN pip install --no-cache-dir -c constraints.txt ".[examples,nuscenes,probe]"
USER 1000
# GKE mounts the driver under /usr/local/nvidia. The NVIDIA container runtime reads the last variable.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV MLFLOW_DISABLE_TELEMETRY=true RAY_USAGE_STATS_ENABLED=0
