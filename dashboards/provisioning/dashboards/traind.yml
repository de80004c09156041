apiVersion: 1
providers:
  - name: traind
    folder: traind
    type: file
    options:
      path: /usr/share/traind/dashboards/grafana
