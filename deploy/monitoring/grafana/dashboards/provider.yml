apiVersion: 1
providers:
  - name: highwater
    options:
      path: /etc/grafana/provisioning/dashboards
