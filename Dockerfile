FROM rust:1.100-trixie AS build
RUN apt-get update && apt-get install -y --no-install-recommends cmake libclang-dev
WORKDIR /src
COPY . .
# A checkout builds for its own CPU, and that image would crash on an older one. The default here runs on any x86
# server with AVX2. Name a later level or a model (x86-64-v4, znver4, neoverse-v1) if all your machines have it.
ARG CPU
RUN case "$(uname -m)" in x86_64) default=x86-64-v3 ;; *) default= ;; esac; cpu=${CPU:-$default}; \
    RUSTFLAGS="${cpu:+-C target-cpu=$cpu}" cargo build --release --locked --bin antiphon

FROM debian:trixie-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /data antiphon \
    && install -d -o antiphon -g antiphon -m 700 /data
COPY --from=build /src/target/release/antiphon /usr/local/bin/
USER 10001
# Downloaded models go under HOME too.
ENV HOME=/data ANTIPHON_DATA_DIR=/data ANTIPHON_HOST=0.0.0.0
VOLUME /data
EXPOSE 8787
ENTRYPOINT ["antiphon"]
CMD ["serve"]
