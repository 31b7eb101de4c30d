# Prometheus alert rules. Every replica reports the same perdure_cluster_ figures, so those take the maximum.
groups:
  - name: perdure
    rules:
      - alert: PerdureDown
        expr: absent(perdure_sessions_owned)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No perdure replica reports metrics.
          description: Nothing is lost, but no session moves until a replica is back.

      - alert: PerdureDatabaseDown
        expr: perdure_database_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use Postgres."
          description: Its commands and runs wait. `perdure doctor` names the cause.

      - alert: PerdureSessionsUnclaimed
        expr: max by (job) (perdure_cluster_sessions_unclaimed) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} sessions have work to do and no replica."
          description: They are `queued` if every replica is at max_sessions, and `stuck` if none has their agent.

      - alert: PerdureSessionsStuck
        expr: max by (job) (perdure_cluster_sessions_stuck) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} sessions have work that no replica can do."
          description: "`perdure sessions --status stuck` lists them, and `perdure doctor` names each cause."

      - alert: PerdureReplicaNearlyFull
        expr: perdure_sessions_owned / perdure_sessions_capacity > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of max_sessions."
          description: Add a replica, or raise max_sessions if this one has CPU to spare.

      - alert: PerdureCommitsSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(perdure_commit_duration_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The slowest 1% of commits take {{ $value | humanizeDuration }} or more.
          description: Each step waits for two. Look at Postgres's disk, and at the replicas' CPU.

      - alert: PerdureSessionsTakenOver
        expr: sum by (job) (increase(perdure_takeovers_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Sessions were taken over from a replica that died or froze.
          description: They carry on, but tools that were running have an unknown outcome.

      - alert: PerdureModelCallsFailing
        expr: |
          sum by (job, gen_ai_request_model) (rate(gen_ai_client_inference_duration_seconds_count{error_type!=""}[10m]))
            / sum by (job, gen_ai_request_model) (rate(gen_ai_client_inference_duration_seconds_count[10m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.gen_ai_request_model }} fail."
          description: These failed after their retries. The error is in each session's log.

      - alert: PerdureApprovalWaiting
        expr: max by (job) (perdure_cluster_approvals_oldest_age_seconds) > 4 * 3600
        labels: { severity: info }
        annotations:
          summary: A request has waited {{ $value | humanizeDuration }} for a person.
          description: "`perdure approvals` lists them."

      - alert: PerdureWebhooksBehind
        expr: max by (job) (perdure_cluster_webhooks_queued) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} webhook messages are not delivered."
          description: The daemon's log has the receiver's answer.

      - alert: PerdureViewerBehind
        expr: perdure_viewer_lag > 1000
        for: 10m
        labels: { severity: info }
        annotations:
          summary: A viewer on {{ $labels.instance }} is {{ $value }} events behind.
          description: It holds up no run, and will read what it missed from the log.

      - alert: PerdureToolsStuck
        expr: perdure_tools_stuck >= 50
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} tool calls on {{ $labels.instance }} have never returned."
          description: The daemon's log names the tool, which is refused at 100. A restart ends the threads.

      - alert: PerdureDataFolderNearlyFull
        expr: perdure_data_folder_free_bytes < 100 * 1024 * 1024
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The data folder of {{ $labels.instance }} has {{ $value | humanize1024 }}B free.
          description: Tools that write files will fail. Deleting sessions frees their workspaces.

      - alert: PerdureSchedulesOverdue
        expr: max by (job) (perdure_cluster_schedules_overdue) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} schedules are due, and no replica fires them."
          description: "`perdure doctor` names them. Most likely no replica has their agent."

      - alert: PerdureFiringsNotStarted
        expr: sum by (job, perdure_outcome) (increase(perdure_schedule_firings_total{perdure_outcome!="started"}[1h])) > 0
        labels: { severity: info }
        annotations:
          summary: "A schedule started no run: its firing has the outcome {{ $labels.perdure_outcome }}."
          description: "`perdure schedules` says which and why. A run that waits for approval makes later firings skip."

      - alert: PerdurePoolNotKeepingUp
        expr: max by (job, perdure_pool) (perdure_cluster_pool_oldest_waiting_seconds) > 60
        labels: { severity: warning }
        annotations:
          summary: A call has waited over a minute for a worker of the pool {{ $labels.perdure_pool }}.
          description: "`perdure pools` says whether its workers are away, busy, or of another version."

      - alert: PerdureWorkersMismatched
        expr: max by (job, perdure_pool) (perdure_cluster_pool_workers_mismatched) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Workers of the pool {{ $labels.perdure_pool }} have different versions of a tool.
          description: Only those with the listed version get its calls. Stop the old workers to switch.

      - alert: PerdureBackgroundWorkFailing
        expr: sum by (job, perdure_activity) (increase(perdure_failures_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The daemon keeps failing at {{ $labels.perdure_activity }}."
          description: It tries again by itself, and its log has the cause.
