global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: highwater
    static_configs:
      - targets: ["broker-1:8080", "broker-2:8080", "broker-3:8080"]
      - targets: ["controller-1:8080", "controller-2:8080", "controller-3:8080"]
