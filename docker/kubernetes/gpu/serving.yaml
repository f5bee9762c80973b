apiVersion: apps/v1
kind: Deployment
metadata:
  name: enginesmith-serving
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/component: serving
  strategy:
    # A new pod could wait for ever for a spare GPU, so an old one goes first.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # Time for a new pod to load its engines before the next one goes.
  minReadySeconds: 30
  template:
    metadata:
      labels: *labels
    spec:
      # The preStop pause, ENGINESMITH_DRAIN_SECONDS, and the exits that follow it.
      terminationGracePeriodSeconds: 60
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: enginesmith
          image: enginesmith
          args: [serve, --no-builder]
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - secretRef: {name: enginesmith-storage}
            - secretRef: {name: enginesmith-keys}
          env:
            # With no CPU limit, the default would go by the node's cores.
            - {name: ENGINESMITH_WORKERS, value: "4"}
          resources:
            requests: {cpu: "6", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          # The port opens once a tiny engine has been built and run.
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 200
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests go on arriving until every proxy has heard that the pod is leaving.
            preStop:
              sleep: {seconds: 10}
---
apiVersion: v1
kind: Service
metadata:
  name: enginesmith
spec:
  selector:
    app.kubernetes.io/component: serving
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: enginesmith-serving
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: serving
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: enginesmith-serving
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: enginesmith-serving}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    # A new pod must fetch and warm its engines, so pods are given up slowly.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
