# `--target api` builds this smaller image, which runs the API, migrations and `reelq keys`.
FROM python:3.12-slim AS api

ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
WORKDIR /src
COPY requirements-api.txt .
RUN pip install --no-deps --requirement requirements-api.txt
COPY . .
RUN pip install --no-deps . && useradd --create-home reelq
USER reelq
WORKDIR /home/reelq

EXPOSE 8000
ENTRYPOINT ["reelq"]
CMD ["--help"]


# torch's wheels carry the CUDA libraries, so the host needs only NVIDIA's driver, 580 or newer.
FROM python:3.12-slim

# Triton builds its kernel launchers with a C compiler, at run time. The guardrails' OpenCV needs
# the two libraries.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libgl1 libglib2.0-0 \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
# GKE mounts the driver here.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /src

# Gigabytes that rarely change get a layer of their own.
COPY constraints-gpu.txt .
# For an older driver, set this to PyTorch's index of builds for CUDA 12.
ARG TORCH_INDEX
RUN pip install --constraint constraints-gpu.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} \
    torch torchvision
COPY . .
RUN pip install --constraint constraints-gpu.txt '.[guardrails]'

# A new volume takes the owner of the folder it is mounted on.
RUN useradd --create-home reelq \
    && install --directory --owner reelq /home/reelq/.cache /home/reelq/.cache/huggingface
USER reelq
WORKDIR /home/reelq

EXPOSE 8000
ENTRYPOINT ["reelq"]
CMD ["--help"]
