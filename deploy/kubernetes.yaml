# It needs the image in a registry of yours, the secret `traind` with the key `token`, the TLS secret `traind-tls`, and
# the claim `training-data`. Both ports speak only TLS, as every call carries the token.
apiVersion: v1
kind: Service
metadata:
  name: traind
spec:
  selector: {app.kubernetes.io/name: traind}
  ports:
    - {name: grpc, port: 7070, targetPort: grpc, appProtocol: https}
    - {name: http, port: 7071, targetPort: http, appProtocol: https}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: traind
spec:
  replicas: 1 # Each daemon has a queue of its own.
  serviceName: traind
  selector:
    matchLabels: {app.kubernetes.io/name: traind}
  template:
    metadata:
      labels: {app.kubernetes.io/name: traind}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7071", prometheus.io/scheme: https}
    spec:
      terminationGracePeriodSeconds: 40 # Running jobs checkpoint first.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 7070
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: traind
          image: traind:cuda
          args: [--data-root, /data, --tls-cert, /etc/traind/tls/tls.crt, --tls-key, /etc/traind/tls/tls.key]
          env:
            - name: TRAIND_TOKEN
              valueFrom:
                secretKeyRef: {name: traind, key: token}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: http, containerPort: 7071}
          resources:
            limits:
              cpu: "8"
              memory: 32Gi # The daemon reads both limits, and admits only the jobs that fit.
              nvidia.com/gpu: "1" # Or amd.com/gpu with the ROCm image; or neither.
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 90 # The search for GPUs may take 120 s.
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: HTTPS}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/traind}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: tls, mountPath: /etc/traind/tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: training-data, readOnly: true}
        - name: tls
          secret: {secretName: traind-tls}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
