# An engine runs only on the kind of GPU that built it: put builders on the kind that serves.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: enginesmith-builder
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/component: builder
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: *labels
    spec:
      # SIGTERM gives a running build back to the queue.
      terminationGracePeriodSeconds: 30
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: enginesmith
          image: enginesmith
          args: [worker]
          envFrom:
            - secretRef: {name: enginesmith-storage}
          env: [] # pod.yaml adds to it.
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
