groups:
  - name: traind
    rules:
      # Within a phase, a worker takes no more memory once its buffers have been touched.
      - alert: TraindMemoryGrowing
        expr: |
          deriv(traind_worker_resident_bytes[30m]) * 3600 > 64 * 2^20
            unless on (instance, job_id) changes(traind_phase[30m]) > 0
        for: 45m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} on {{ $labels.device }} grows by {{ $value | humanize1024 }}B an hour within a phase.
          remedy: This is a leak in traind or a library. Pause and resume the job to start a fresh worker, and report it.

      - alert: TraindMemoryOverPlan
        expr: |
          traind_memory_cached_bytes > traind_memory_planned_bytes
            or traind_worker_resident_bytes{device=~"(.*/)?cpu.*"} > traind_memory_planned_bytes
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_id }} holds {{ $value | humanize1024 }}B of {{ $labels.device }}, which is more than its plan.
          remedy: Other jobs on the device may run out of memory. Pause it, and report it.

      - alert: TraindJobStalled
        expr: changes(traind_step[5m]) == 0
        for: 25m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} has made no step for half an hour.
          remedy: trainctl status says what it waits for. A long validation also makes no steps.

      - alert: TraindCheckpointStale
        expr: traind_checkpoint_age_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} would lose {{ $value | humanizeDuration }} of work in a crash.
          remedy: Look at its checkpoint.every_seconds, and at the state directory's disk.

      - alert: TraindCheckpointFailing
        expr: increase(traind_checkpoint_failures_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The daemon at {{ $labels.instance }} could not write a checkpoint.
          remedy: Free some of the state directory's disk. A job that it paused then goes on by itself.

      - alert: TraindWaitingOnData
        expr: rate(traind_data_wait_seconds_total[5m]) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} waits for data {{ $value | humanizePercentage }} of the time.
          remedy: Give the daemon more cores, or put the data on a faster disk.

      - alert: TraindLibraryDown
        expr: traind_device_library_up == 0
        labels: {severity: warning}
        annotations:
          summary: Jobs on {{ $labels.device }} run without {{ $labels.library }}.
          remedy: trainctl devices says why. Mend that, and restart the daemon.

      - alert: TraindDown
        expr: up{job="traind"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The daemon at {{ $labels.instance }} does not answer.
          remedy: Start it. Its jobs go on from their last checkpoints.
