apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../gpu

images:
  - name: enginesmith
    newTag: cpu

patches:
  - target: {kind: Deployment}
    patch: |
      - {op: remove, path: /spec/template/spec/tolerations}
      - {op: remove, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu}
  # The default budget goes by the node's memory, not the pod's.
  - target: {kind: Deployment, name: enginesmith-serving}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: ENGINESMITH_MEMORY_BUDGET_MB, value: "8192"}
