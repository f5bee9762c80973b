apiVersion: batch/v1
kind: Job
metadata:
  name: enginesmith-migration
spec:
  backoffLimit: 4
  activeDeadlineSeconds: 1800
  # A Job cannot be changed, so it must be gone before the next release is applied.
  ttlSecondsAfterFinished: 300
  template:
    metadata:
      labels:
        app.kubernetes.io/component: migration
    spec:
      restartPolicy: Never
      containers:
        - name: enginesmith
          image: enginesmith
          args: [migrate]
          envFrom:
            - secretRef: {name: enginesmith-storage}
          env: [] # pod.yaml adds to it.
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 512Mi}
