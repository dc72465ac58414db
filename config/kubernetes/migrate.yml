# Installs or upgrades the schema. Run it to its end before the Deployments get a new image.
apiVersion: batch/v1
kind: Job
metadata:
  name: sendonce-migrate
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: { app.kubernetes.io/name: sendonce, app.kubernetes.io/component: migrate }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }
      volumes: [{ name: settings, configMap: { name: sendonce } }]
      containers:
        - name: sendonce
          image: sendonce
          args: [migrate, --config, /etc/sendonce/sendonce.toml]
          envFrom: [{ secretRef: { name: sendonce } }]
          volumeMounts: [{ name: settings, mountPath: /etc/sendonce }]
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          resources: { requests: { cpu: 100m, memory: 64Mi } }
