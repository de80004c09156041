# promtool test rules alerts_test.yml. Each case has a job that is at fault, and healthy ones that resemble it.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a leak is growth, and a warm-up or a larger phase is not
    interval: 1m
    input_series:
      - {series: 'traind_worker_resident_bytes{job_id="leaks", device="cpu"}', values: 1073741824+2097152x120}
      - {series: 'traind_worker_resident_bytes{job_id="warms", device="cpu"}', values: 0+100000000x10 1000000000x110}
      - {series: 'traind_worker_resident_bytes{job_id="resizes", device="cpu"}', values: 1e9x19 2e9x19 3e9x19 4e9x60}
      - {series: 'traind_phase{job_id="leaks"}', values: 1x120}
      - {series: 'traind_phase{job_id="warms"}', values: 1x120}
      - {series: 'traind_phase{job_id="resizes"}', values: 1x19 2x19 3x19 4x60}
    alert_rule_test:
      - {eval_time: 40m, alertname: TraindMemoryGrowing, exp_alerts: []}
      - eval_time: 70m
        alertname: TraindMemoryGrowing
        exp_alerts:
          - exp_labels: {severity: warning, job_id: leaks, device: cpu}
            exp_annotations:
              summary: Job leaks on cpu grows by 120MiB an hour within a phase.
              remedy: This is a leak in traind or a library. Pause and resume the job to start a fresh worker, and report it.

  - name: host memory counts against the plan only on a CPU
    interval: 1m
    input_series:
      - {series: 'traind_memory_planned_bytes{job_id="over", device="cpu:1"}', values: 1024x5}
      - {series: 'traind_worker_resident_bytes{job_id="over", device="cpu:1"}', values: 2048x5}
      - {series: 'traind_memory_planned_bytes{job_id="within", device="cuda:0"}', values: 1024x5}
      - {series: 'traind_memory_cached_bytes{job_id="within", device="cuda:0"}', values: 1024x5}
      - {series: 'traind_worker_resident_bytes{job_id="within", device="cuda:0"}', values: 2048x5}
    alert_rule_test:
      - eval_time: 3m
        alertname: TraindMemoryOverPlan
        exp_alerts:
          - exp_labels: {severity: critical, job_id: over, device: "cpu:1"}
            exp_annotations:
              summary: Job over holds 2kiB of cpu:1, which is more than its plan.
              remedy: Other jobs on the device may run out of memory. Pause it, and report it.

  - name: a job that stands still has stalled, and a slow or a finished one has not
    interval: 1m
    input_series:
      - {series: 'traind_step{job_id="stuck"}', values: 0+50x10 500x50}
      - {series: 'traind_step{job_id="slow"}', values: 1x14 2x14 3x14 4x15}
      - {series: 'traind_step{job_id="done"}', values: 0+50x10 stale}
    alert_rule_test:
      - {eval_time: 35m, alertname: TraindJobStalled, exp_alerts: []}
      - eval_time: 45m
        alertname: TraindJobStalled
        exp_alerts:
          - exp_labels: {severity: warning, job_id: stuck}
            exp_annotations:
              summary: Job stuck has made no step for half an hour.
              remedy: trainctl status says what it waits for. A long validation also makes no steps.

  - name: a checkpoint that only ages is stale
    interval: 1m
    input_series:
      - {series: 'traind_checkpoint_age_seconds{job_id="unsaved"}', values: 0+60x90}
      - {series: 'traind_checkpoint_age_seconds{job_id="saved"}', values: 0+60x44 0+60x45}
    alert_rule_test:
      - eval_time: 70m
        alertname: TraindCheckpointStale
        exp_alerts:
          - exp_labels: {severity: warning, job_id: unsaved}
            exp_annotations:
              summary: Job unsaved would lose 1h 10m 0s of work in a crash.
              remedy: Look at its checkpoint.every_seconds, and at the state directory's disk.

  - name: a failed checkpoint is told at once, and then forgotten
    interval: 1m
    input_series:
      - {series: 'traind_checkpoint_failures_total{instance="a"}', values: 0x9 1x30}
    alert_rule_test:
      - eval_time: 10m
        alertname: TraindCheckpointFailing
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The daemon at a could not write a checkpoint.
              remedy: Free some of the state directory's disk. A job that it paused then goes on by itself.
      - {eval_time: 30m, alertname: TraindCheckpointFailing, exp_alerts: []}

  - name: waiting half of the time is too much, and a thirtieth is not
    interval: 1m
    input_series:
      - {series: 'traind_data_wait_seconds_total{job_id="starved"}', values: 0+30x30}
      - {series: 'traind_data_wait_seconds_total{job_id="fed"}', values: 0+2x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: TraindWaitingOnData
        exp_alerts:
          - exp_labels: {severity: warning, job_id: starved}
            exp_annotations:
              summary: Job starved waits for data 50% of the time.
              remedy: Give the daemon more cores, or put the data on a faster disk.

  - name: only the library that cannot be used is named
    interval: 1m
    input_series:
      - {series: 'traind_device_library_up{device="cuda:0", library="cuDNN"}', values: 0x2}
      - {series: 'traind_device_library_up{device="cuda:0", library="NCCL", version="2.27.7"}', values: 1x2}
    alert_rule_test:
      - eval_time: 1m
        alertname: TraindLibraryDown
        exp_alerts:
          - exp_labels: {severity: warning, device: "cuda:0", library: cuDNN}
            exp_annotations:
              summary: Jobs on cuda:0 run without cuDNN.
              remedy: trainctl devices says why. Mend that, and restart the daemon.

  - name: a restart is not an outage
    interval: 1m
    input_series:
      - {series: 'up{job="traind", instance="gone"}', values: 1 0x5}
      - {series: 'up{job="traind", instance="restarted"}', values: 1 1 1 1 0 1}
    alert_rule_test:
      - eval_time: 4m
        alertname: TraindDown
        exp_alerts:
          - exp_labels: {severity: critical, job: traind, instance: gone}
            exp_annotations:
              summary: The daemon at gone does not answer.
              remedy: Start it. Its jobs go on from their last checkpoints.
