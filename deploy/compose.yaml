# TRAIND_DATA=/path/to/data docker compose -f deploy/compose.yaml up
# The page is at http://127.0.0.1:7071, and Grafana at http://127.0.0.1:3000.
name: traind

services:
  traind:
    image: traind:${TRAIND_BACKEND:-cpu}
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: {BACKEND: "${TRAIND_BACKEND:-cpu}"}
    environment: [TRAIND_TOKEN, HF_TOKEN]
    # Only on loopback: without TLS, the token must not leave this machine.
    ports: ["127.0.0.1:7070:7070", "127.0.0.1:7071:7071"]
    volumes:
      - state:/var/lib/traind
      - ${TRAIND_DATA:?set it to the absolute path of the folder that jobs may read}:/data:ro
    stop_grace_period: 40s # Running jobs checkpoint first.
    restart: unless-stopped
    # With TRAIND_BACKEND=cuda:
    # gpus: all
    # With TRAIND_BACKEND=rocm, and the number of the host's render group:
    # devices: [/dev/kfd, /dev/dri]
    # group_add: ["993"]

  prometheus:
    image: prom/prometheus:v2.53.0
    volumes:
      - ../dashboards/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      TRAIND_PROMETHEUS_URL: http://prometheus:9090
      GF_AUTH_ANONYMOUS_ENABLED: "true" # To view; /metrics needs no token either.
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /usr/share/traind/dashboards/grafana/training.json
    volumes:
      - ../dashboards/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../dashboards/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../dashboards/grafana:/usr/share/traind/dashboards/grafana:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  state:
  prometheus:
  grafana:
