apiVersion: 1
datasources:
  - name: Prometheus for traind
    uid: traind-prometheus
    type: prometheus
    access: proxy
    url: $TRAIND_PROMETHEUS_URL # From Grafana's environment.
    jsonData:
      timeInterval: 5s # The scrape interval.
