apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: enginesmith

resources:
  - namespace.yaml
  - migration.yaml
  - serving.yaml
  - builder.yaml

images:
  - name: enginesmith
    newTag: gpu

labels:
  - pairs:
      app.kubernetes.io/name: enginesmith
    includeSelectors: true

patches:
  - path: pod.yaml
    target:
      kind: Deployment|Job
