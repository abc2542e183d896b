# statecached and an engine that share the data socket: docker compose -f packaging/compose.yaml up
name: statecache

services:
  statecached:
    build: ..
    environment:
      STATECACHE_CAPACITY: 20 GiB
    volumes:
      - store:/var/lib/statecache
      - socket:/run/statecache
    # Remove this to use metrics_listen, or listen, which then needs TLS and authentication (docs/security.md).
    network_mode: none
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  # The CLI stands in for an engine: it stores one prompt, and looks up another that starts the same way.
  # For your own, keep group_add, environment, volumes and depends_on.
  engine:
    build: ..
    user: "1000:1000"
    group_add: ["10002"] # statecache-clients
    environment:
      STATECACHE_ADDRESS: /run/statecache/data.sock
    volumes:
      - socket:/run/statecache:ro
      - ../examples/first-hit:/example:ro
    depends_on:
      statecached:
        condition: service_healthy
    healthcheck:
      disable: true
    working_dir: /example
    entrypoint:
      - sh
      - -ec
      - |
        statecache put --manifest manifest.json --tokens prompt.json --input state.safetensors
        statecache lookup --manifest manifest.json --tokens next-prompt.json

volumes:
  store:
  socket:
