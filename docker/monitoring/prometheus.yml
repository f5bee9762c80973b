# List each serving host once, not a load balancer: every host counts its own requests.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: enginesmith
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # If the service has keys. An infer key will do.
    # authorization: {credentials_file: enginesmith.key}
