# `--target api` builds this smaller image, which runs the API, migrations and `reelq keys`.
FROM python:3.12-slim AS api

ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
WORKDIR /src
COPY requirements-api.txt .
RUN pip install --no-deps --requirement requirements-api.txt
COPY . .
RUN pip install --no-deps . && rm -r build && useradd --create-home reelq
USER reelq
WORKDIR /home/reelq

EXPOSE 8000
ENTRYPOINT ["reelq"]
CMD ["--help"]


# torch's wheels carry the CUDA libraries, so the host needs only NVIDIA's driver, 580 or newer.
FROM python:3.12-slim

# Triton builds its kernel launchers with a C compiler, at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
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
# The guardrails ask for OpenCV's desktop build, which writes into the folder of our headless one.
# The last release of FlashAttention-3 for CUDA 12 is 0.0.2.
RUN pip install --constraint constraints-gpu.txt '.[guardrails]' \
    && pip uninstall --yes opencv-python opencv-python-headless \
    && pip install --constraint constraints-gpu.txt opencv-python-headless \
    && if [ -n "$TORCH_INDEX" ]; then pip install --no-deps fa3-fwd==0.0.2; fi

# A new volume takes the owner of the folder it is mounted on.
RUN useradd --create-home reelq \
    && install --directory --owner reelq /home/reelq/.cache /home/reelq/.cache/huggingface
USER reelq
WORKDIR /home/reelq

EXPOSE 8000
ENTRYPOINT ["reelq"]
CMD ["--help"]
