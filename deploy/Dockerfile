# From the repository's root: docker build --file deploy/Dockerfile --tag highwater .
ARG BUILDER_IMAGE=rust:1.95-slim-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${BUILDER_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release && strip -o /highwater target/release/highwater

FROM ${RUNTIME_IMAGE}
# Health checks that were written for other Kafka images often use nc. Ours needs openssl for a node on HTTPS.
RUN apt-get update \
    && apt-get install -y --no-install-recommends netcat-openbsd openssl \
    && rm -rf /var/lib/apt/lists/*
COPY deploy/bin /usr/local/bin
# Kafka's tools, where each of those images has them.
RUN mkdir -p /opt/kafka/bin /opt/bitnami/kafka/bin \
    && for tool in acls broker-api-versions cluster configs console-consumer console-producer consumer-groups \
         features metadata-quorum reassign-partitions server-start storage topics; do \
         for folder in /usr/bin /opt/kafka/bin /opt/bitnami/kafka/bin; do \
           ln -s /usr/local/bin/kafka-alias $folder/kafka-$tool \
           && ln -s /usr/local/bin/kafka-alias $folder/kafka-$tool.sh || exit 1; \
         done; \
       done
COPY deploy/image /usr/local/lib/highwater
RUN useradd --uid 1000 --create-home appuser && /usr/local/lib/highwater/lay-out
# The parents of the two data directories. A volume declared on a data directory itself would hide the data of a compose
# file that mounts its parent.
VOLUME ["/var/lib/kafka", "/bitnami"]
COPY --from=build /highwater /usr/local/bin/highwater
ENV HIGHWATER_IMAGE=true
USER 1000:1000
WORKDIR /home/appuser
EXPOSE 9092
# No entry point, so that a compose file's own command runs as it is.
CMD ["highwater", "server"]
