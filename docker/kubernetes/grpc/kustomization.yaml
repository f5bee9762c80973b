# Adds gRPC on port 8001.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../gpu

patches:
  - target: {kind: Deployment, name: enginesmith-serving}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: ENGINESMITH_GRPC_PORT, value: "8001"}
      - op: add
        path: /spec/template/spec/containers/0/ports/-
        value: {name: grpc, containerPort: 8001}
  - target: {kind: Service, name: enginesmith}
    patch: |
      - op: add
        path: /spec/ports/-
        value: {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
