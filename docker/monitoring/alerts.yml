# Prometheus alert rules. docs/monitoring.md says what to do about each.
groups:
  - name: enginesmith
    rules:
      - alert: EnginesmithHostDown
        expr: up{job=~".*enginesmith.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus, or refuses its key."

      - alert: EnginesmithModelNotServing
        # Its pinned version cannot load, or it has lost its live version and has not been deleted.
        expr: |
          count by (job, instance, model) (
            enginesmith_live_version
            and on (job, instance, model, version) enginesmith_version_state{state="unavailable"}
            or last_over_time(enginesmith_live_version[1d])
            and on (job, instance, model, version) enginesmith_version_state{state="unavailable"}
            unless on (job, instance, model) enginesmith_live_version
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} cannot be served on {{ $labels.instance }}."

      - alert: EnginesmithRequestsFailing
        # Only the service's own failures. Wrong input is the client's.
        expr: |
          sum by (job, model) (rate(enginesmith_request_errors_total{code=~"cannot_run_here|deadline_passed|internal_error|out_of_memory|runner_lost|unavailable"}[5m]))
          > 0.01 * (
            sum by (job, model) (rate(enginesmith_requests_total[5m]))
            + sum by (job, model) (rate(enginesmith_request_errors_total[5m]))
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests for {{ $labels.model }} fail."

      - alert: EnginesmithOverloaded
        expr: sum by (job, instance) (rate(enginesmith_http_responses_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses requests because a queue is full."

      - alert: EnginesmithQueueSlow
        expr: histogram_quantile(0.99, sum by (job, model, le) (rate(enginesmith_queue_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} wait over a second for their run."

      - alert: EnginesmithRunnersCrashing
        expr: increase(enginesmith_runner_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Runners keep being replaced on {{ $labels.instance }}."

      - alert: EnginesmithHostsDisagree
        expr: max by (job, model) (enginesmith_live_version) != min by (job, model) (enginesmith_live_version)
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Hosts serve different versions of {{ $labels.model }}."

      - alert: EnginesmithDatabaseDown
        expr: enginesmith_database_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the database, so it misses releases and revoked keys."

      - alert: EnginesmithBuildsStuck
        expr: |
          max by (job) (enginesmith_builds{state="queued"}) > 0
          unless max by (job) (enginesmith_builds{state="running"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Builds are queued, and no worker takes them."
