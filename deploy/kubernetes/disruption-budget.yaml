apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: consign
spec:
  # With one replica, 0 would block every node drain. An eviction is a short outage that loses no message.
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: consign
