# What every process reads. docs/kubernetes.md gives the steps, and makes the Secret `sendonce` that holds the URLs.
#
# These manifests are checked against Kubernetes's schema only. They have not been run on a cluster.
apiVersion: v1
kind: ConfigMap
metadata:
  name: sendonce
data:
  sendonce.toml: |
    [log]
    format = "json"

    [destinations.mail]
    kind = "smtp"
    from = "Acme <no-reply@acme.example>"
    # Its url holds a password, so it comes from the Secret, as SENDONCE_DESTINATIONS__MAIL__URL.
