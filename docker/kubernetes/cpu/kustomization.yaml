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
