groups:
  - name: consign
    rules:
      - alert: ConsignDown
        expr: up{job="consign"} == 0 or absent(up{job="consign"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The gateway cannot be scraped, or is not among the targets.

      - alert: ConsignBrokerNotReady
        expr: consign_broker_ready == 0 and consign_broker_alarm == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A link is down or the topology differs from the config; /v1/status says which.

      - alert: ConsignBrokerAlarm
        expr: consign_broker_alarm == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The broker is short of memory or disk. Publishes wait in the journal.

      - alert: ConsignPeerDown
        expr: consign_peer_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A replica does not answer.

      - alert: ConsignReplicaAway
        expr: max by (peer) (consign_away_messages) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A replica is away with messages. Start it, import its journal, or forget it.

      - alert: ConsignLogBehind
        expr: consign_log_caught_up == 0 and consign_broker_ready == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The gateway has not caught up with the shared log, so it forwards no delayed messages.

      - alert: ConsignBacklogOld
        expr: consign_backlog_age_seconds > 300
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A message has been pending for over five minutes.

      - alert: ConsignMessagesParked
        expr: consign_parked_messages > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Messages are parked. Mend the cause in last_error and retry them.

      - alert: ConsignMessagesOverdue
        expr: consign_overdue_messages > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Tracked messages were not acked in time. Retry or cancel them.

      - alert: ConsignDeadLetters
        expr: consign_queue_dead_messages > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A queue has dead letters. Redrive or discard them.

      # Each replica reports an upper bound, so the lowest is the best. In a dead_letter_queue every ready message
      # is a dead letter, which ConsignDeadLetters reports.
      - alert: ConsignMessagesOld
        expr: >-
          min by (broker, queue) (consign_queue_oldest_age_seconds) > 900
          unless max by (broker, queue) (consign_queue_paused) == 1
          unless max by (broker, queue) (consign_queue_dead_messages == consign_queue_ready_messages) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A ready message may have waited over 15 minutes. Add consumers, or see why they have stopped.

      - alert: ConsignGroupBlocked
        expr: max by (broker, queue) (consign_group_blocked_seconds) > 900
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: A group's first message has been failing for 15 minutes, and holds up the rest. Retry or reject it.

      - alert: ConsignPushFailing
        expr: max by (broker, queue) (consign_push_failing) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A queue's endpoint has taken nothing for five minutes. Its messages wait.

      - alert: ConsignScheduleStopped
        expr: max by (broker) (consign_schedules_stopped) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: A schedule cannot publish. List the schedules to see why.

      - alert: ConsignQueuePaused
        expr: max by (broker, queue) (consign_queue_paused) == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: A queue has been paused for an hour. Ask who paused it whether it can be resumed.

      - alert: ConsignQueueStalled
        expr: >-
          max by (broker, queue) (consign_queue_ready_messages) > 0
          and sum by (broker, queue) (rate(consign_acks_total[5m])) == 0
          unless max by (broker, queue) (consign_queue_paused) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A queue has messages, and none is acked through any replica.

      - alert: ConsignJournalFilling
        expr: consign_journal_bytes / consign_journal_limit_bytes > 0.8
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The journal is near journal.max_size, where publishes are refused.

      - alert: ConsignSparesFilling
        expr: consign_spare_bytes / consign_spare_limit_bytes > 0.8
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Tracked messages are near journal.spare_size, where more are refused.

      - alert: ConsignScheduledFilling
        expr: consign_scheduled_bytes / consign_scheduled_limit_bytes > 0.8
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Scheduled messages are near journal.scheduled_size, where more are refused.

      - alert: ConsignDiskLow
        expr: consign_disk_free_bytes < 2 * consign_disk_floor_bytes
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The volume is near journal.min_free, where publishes are refused.

      - alert: ConsignKeysFilling
        expr: consign_idempotency_keys / consign_idempotency_keys_limit > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Idempotency keys are near limits.keys. Raise it, or shorten publish.key_window.

      - alert: ConsignJournalSlow
        expr: histogram_quantile(0.99, rate(consign_journal_flush_seconds_bucket[5m])) > 0.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Over one journal sync in a hundred takes half a second. Look at the disk.

      - alert: ConsignShedding
        expr: rate(consign_errors_total{code=~"overloaded|journal-full|too-many-leases"}[2m]) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Requests keep being refused at a limit, or at a token's share of one.

      - alert: ConsignReloadFailed
        expr: increase(consign_config_reloads_total{outcome="failed"}[15m]) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: A reload failed and the old settings stay. Mend the file before the next restart.
