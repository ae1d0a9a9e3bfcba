# From the repository's root: docker build -f deploy/Dockerfile -t consign:0.1.0 .

FROM rust:1.95-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target,sharing=locked \
    cargo build --release --locked --bin consign && cp target/release/consign /consign

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 consign \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/consign --shell /usr/sbin/nologin consign \
    && install -d -o 10001 -g 10001 -m 0700 /var/lib/consign
COPY --from=build /consign /usr/local/bin/consign

# These override a config file. The journal is a subfolder so that a repair can put another beside it.
ENV CONSIGN__LISTEN=0.0.0.0:8470
ENV CONSIGN__JOURNAL__DIR=/var/lib/consign/journal
USER 10001:10001
VOLUME /var/lib/consign
EXPOSE 8470
ENTRYPOINT ["consign"]
CMD ["serve", "--config", "/etc/consign/consign.toml"]
