# What the serving, builder and migration pods have in common.
- op: add
  path: /spec/template/spec/automountServiceAccountToken
  value: false
# Or the Service would set ENGINESMITH_PORT to a URL.
- op: add
  path: /spec/template/spec/enableServiceLinks
  value: false
- op: add
  path: /spec/template/spec/securityContext
  value:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    seccompProfile: {type: RuntimeDefault}
- op: add
  path: /spec/template/spec/containers/0/securityContext
  value:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
# Named, so that a pod does not start without them. It would keep its state in /data, and lose it.
- op: add
  path: /spec/template/spec/containers/0/env/-
  value:
    name: ENGINESMITH_DATABASE_URL
    valueFrom: {secretKeyRef: {name: enginesmith-storage, key: ENGINESMITH_DATABASE_URL}}
- op: add
  path: /spec/template/spec/containers/0/env/-
  value:
    name: ENGINESMITH_BLOB_URL
    valueFrom: {secretKeyRef: {name: enginesmith-storage, key: ENGINESMITH_BLOB_URL}}
# /data holds only caches, and the files of uploads and builds under way.
- op: add
  path: /spec/template/spec/volumes
  value:
    - {name: data, emptyDir: {sizeLimit: 100Gi}}
    - {name: tmp, emptyDir: {sizeLimit: 10Gi}}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts
  value:
    - {name: data, mountPath: /data}
    - {name: tmp, mountPath: /tmp}
