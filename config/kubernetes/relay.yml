# One relay leads, and the other stands by.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sendonce-relay
  labels: { app.kubernetes.io/name: sendonce }
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: sendonce, app.kubernetes.io/component: relay }
  template:
    metadata:
      labels: { app.kubernetes.io/name: sendonce, app.kubernetes.io/component: relay }
    spec:
      # Longer than shutdown_timeout: a SIGKILL puts the sends in flight in doubt.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }
      volumes: [{ name: settings, configMap: { name: sendonce } }]
      containers:
        - name: sendonce
          image: sendonce
          args: [relay, --listen, "0.0.0.0:8470", --config, /etc/sendonce/sendonce.toml]
          envFrom: [{ secretRef: { name: sendonce } }]
          volumeMounts: [{ name: settings, mountPath: /etc/sendonce }]
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          resources: { requests: { cpu: 100m, memory: 128Mi } }
          ports: [{ name: http, containerPort: 8470 }]
          # Not /readyz: a restart cures no outage of Postgres or RabbitMQ, and would lose the receipts that a worker keeps.
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 5, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, timeoutSeconds: 5, periodSeconds: 5 }
