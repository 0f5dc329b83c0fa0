# llmjob plus an engine.
#
#   docker build -t llmjob .
#   docker run --gpus all -p 127.0.0.1:11434:11434 -v models:/models -e LLMJOB_API_KEY=a-secret \
#       llmjob serve llama3 --bind 0.0.0.0
#
# As `--image` on Kubernetes it needs no copy step. ENGINE_IMAGE can be any image with sh and
# llama-server, ollama or vllm, whose glibc is no older than BUILD_IMAGE's.
ARG BUILD_IMAGE=docker.io/library/rust:1-bookworm
ARG ENGINE_IMAGE=docker.io/ollama/ollama:0.32.15

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --bin llmjob && cp "${CARGO_TARGET_DIR:-target}/release/llmjob" /llmjob

FROM ${ENGINE_IMAGE}
USER 0
# Open to any uid, since some clusters choose their own.
RUN mkdir -p /models /home/llmjob && chmod 1777 /models /home/llmjob
COPY --from=build /llmjob /usr/local/bin/llmjob
ENV HOME=/home/llmjob WORK=/models
USER 1000:1000
EXPOSE 11434
ENTRYPOINT ["llmjob"]
CMD ["--help"]
