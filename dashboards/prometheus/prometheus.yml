# For deploy/compose.yaml, where the daemon's host is named traind.
global:
  scrape_interval: 5s # A job's series outlive it by 15 s.
  evaluation_interval: 30s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: traind
    static_configs:
      - targets: ["traind:7071"]
