# Postgres, two replicas, a worker and Jaeger, on this machine's loopback. See docs/operations.md.
name: perdure

x-container: &container
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  restart: unless-stopped
  stop_grace_period: 35s # Time to drain, and to close.
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-replica: &replica
  <<: *container
  environment:
    PERDURE_TOKEN: ${PERDURE_TOKEN:?set PERDURE_TOKEN to a long random text}
    PERDURE_DATABASE_URL: postgresql://perdure@postgres/perdure
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD to a long random text}
    OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4318/v1/traces
  env_file:
    - path: .env # Providers' keys go here.
      required: false
  depends_on:
    postgres:
      condition: service_healthy
  healthcheck:
    test: [CMD, perdure, agents]
    interval: 30s
    start_period: 30s

services:
  # A replica tells the others its host name, so that must be its service's name.
  perdure-1:
    <<: *replica
    hostname: perdure-1
    ports: ["127.0.0.1:7437:7437", "127.0.0.1:7438:7438"]
    volumes:
      - ./config:/etc/perdure:ro
      - data-1:/var/lib/perdure
      - workspaces:/var/lib/perdure/workspaces
      - cache:/var/cache/perdure

  perdure-2:
    <<: *replica
    hostname: perdure-2
    ports: ["127.0.0.1:7447:7437", "127.0.0.1:7448:7438"]
    volumes:
      - ./config:/etc/perdure:ro
      - data-2:/var/lib/perdure
      - workspaces:/var/lib/perdure/workspaces
      - cache:/var/cache/perdure

  # It starts only when named, because a running daemon has to make its token:
  #   echo "PERDURE_TOKEN=$(perdure token create billing --role work --pool billing)" > worker/.env
  #   docker compose up --build --detach worker
  worker:
    <<: *container
    profiles: [worker]
    command: [worker, billing, --pool, billing, --drain-s, "25"]
    environment:
      PERDURE_SERVER: perdure-1:7437,perdure-2:7437
    env_file:
      - path: worker/.env # Its token and its tools' secrets. The other .env has the admin's and the database's.
        required: false
    volumes: ["./worker:/etc/perdure:ro"]

  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: perdure
      POSTGRES_PASSWORD: *password
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      # Over TCP, because the server that sets up a new volume listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=perdure]
      interval: 2s
      retries: 30
    restart: unless-stopped

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    ports: ["127.0.0.1:16686:16686"]
    restart: unless-stopped

volumes:
  data-1:
  data-2:
  workspaces:
  cache:
  postgres:
