apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: enginesmith-builder
  labels:
    app.kubernetes.io/name: enginesmith
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: enginesmith-builder}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: External
      external:
        metric: {name: enginesmith_builds_unfinished}
        target: {type: AverageValue, averageValue: "2"}
  behavior:
    # The build of a builder that is removed starts again on another.
    scaleDown:
      stabilizationWindowSeconds: 1800
