# Scales by the queues, which needs a metrics adapter. docs/deployment.md gives the two queries.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: enginesmith

resources:
  - ../gpu
  - builder-autoscaler.yaml

patches:
  - target: {kind: HorizontalPodAutoscaler, name: enginesmith-serving}
    patch: |
      - op: add
        path: /spec/metrics/-
        value:
          type: Pods
          pods:
            metric: {name: enginesmith_requests_waiting}
            target: {type: AverageValue, averageValue: "16"}
