# Merge this into your own. The rules expect the job to be called consign.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: consign
    scrape_interval: 15s
    authorization:
      credentials_file: /etc/prometheus/consign-monitor-token
    static_configs:
      - targets: ["127.0.0.1:8470"]
