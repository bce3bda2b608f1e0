# The server's image. docs/operations.md says how to build and run it.
ARG PYTHON=3.12

FROM docker.io/library/python:${PYTHON}-slim AS build
# "cuda" for NVIDIA GPUs, "audio" for Whisper, or both with a comma.
ARG EXTRAS=""
RUN apt-get update && apt-get install --yes --no-install-recommends g++
WORKDIR /source
COPY . .
RUN python -m venv /opt/whimbrel \
    && /opt/whimbrel/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM docker.io/library/python:${PYTHON}-slim
ARG EXTRAS=""
# Triton compiles its launchers while the server runs.
RUN case "$EXTRAS" in *cuda*) \
        apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
        && rm -rf /var/lib/apt/lists/* ;; \
    esac \
    && useradd --create-home --uid 1000 whimbrel \
    && install --directory --owner whimbrel /cache
COPY --from=build /opt/whimbrel /opt/whimbrel
ENV PATH=/opt/whimbrel/bin:$PATH HF_HOME=/cache WHIMBREL_WEIGHT_CACHE=/cache/whimbrel-weights
USER 1000
EXPOSE 8000
ENTRYPOINT ["whimbrel", "serve", "--host", "0.0.0.0"]
